"""A pickle may call `getattr` for a member of an enum, as Python 3.11.2's do, and for no more."""

import enum
import pickle
from unittest import mock

import pytest
import torch.distributed.checkpoint as dcp

import shardq8
from tests.checkpoint.peers.common import Net
from tests.models import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def _by_name(member, protocol):
    return getattr, (type(member), member.name)


def test_an_index_with_such_enums_loads(tmp_path):
    with mock.patch.object(enum.Enum, "__reduce_ex__", _by_name):
        dcp.save({"model": Net().state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    assert b"getattr" in (tmp_path / ".metadata").read_bytes()
    shardq8.load(tmp_path, net := Net(seed=1))
    assert_identical(net.state_dict(), Net().state_dict())


class _Attribute:
    def __init__(self, owner):
        self._owner = owner

    def __reduce__(self):
        return getattr, (self._owner, "__init__")


@pytest.mark.parametrize("owner", [dcp.Metadata, dcp.metadata._MEM_FORMAT_ENCODING])
def test_no_other_attribute_can_be_reached(owner, tmp_path):
    dcp.save({"model": Net().state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(_Attribute(owner)))
    with pytest.raises(shardq8.CheckpointError, match="getattr is only allowed for a member"):
        shardq8.load(tmp_path, Net())
