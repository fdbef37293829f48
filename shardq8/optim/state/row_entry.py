from shardq8.optim.state.saved import CodecRecord

PartOfCodec = CodecRecord
