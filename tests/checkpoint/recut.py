"""Rewrites a sharded checkpoint with other cuts, by docs/format.md and the safetensors package."""

import itertools
import json
import zlib

import safetensors.torch
import torch


def write_manifest(folder, content):
    crc32 = zlib.crc32(json.dumps(content, separators=(",", ":")).encode())
    document = {"format": "shardq8", "version": 1, "crc32": crc32, "content": content}
    (folder / "manifest.json").write_text(json.dumps(document, separators=(",", ":")))


def recut(folder, file_count, cut):
    """`cut(size)` gives a tensor's pieces, each as its first element and its file's number."""
    content = json.loads((folder / "manifest.json").read_text())["content"]
    old = {}
    for file in content["files"]:
        old |= safetensors.torch.load((folder / file["name"]).read_bytes())
        (folder / file["name"]).unlink()
    files = [{} for _ in range(file_count)]
    for key, tensor in content["tensors"].items():
        starts = sorted(piece["start"] for piece in tensor["pieces"])
        tensor["pieces"] = []
        if starts:
            whole = torch.cat([old[f"{key}@{start}"] for start in starts])
            for (start, file), (stop, _) in itertools.pairwise([*cut(len(whole)), (len(whole), 0)]):
                files[file][f"{key}@{start}"] = whole[start:stop].clone()

    content["files"] = []
    for number, tensors in enumerate(files):
        name, data = f"rank-{number:05d}-0a1b2c3d.safetensors", safetensors.torch.save(tensors)
        (folder / name).write_bytes(data)
        size = 8 + int.from_bytes(data[:8], "little")
        record = {"name": name, "size": len(data), "header_size": size}
        content["files"].append(record | {"crc32": zlib.crc32(data[:size])})
        for piece, entry in json.loads(data[8:size]).items():
            key, _, start = piece.rpartition("@")
            begin, end = (size + offset for offset in entry["data_offsets"])
            content["tensors"][key]["pieces"].append(
                {"start": int(start), "count": entry["shape"][0], "file": number, "offset": begin}
                | {"crc32": zlib.crc32(data[begin:end])}
            )
    write_manifest(folder, content)
