"""A trainer's side of an update, as frameworks for SGLang do it: `URL PORT BACKEND ROUNDS`.

ROUNDS is JSON. Each broadcasts a checkpoint in buckets, during a pause, and prints the replies.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed import distributed_c10d as c10d

from tests.support.cluster import Cluster

GROUP, BUCKET = "actor-pp_0", 6


def form_group(port, size, backend):
    """A second default group, beside any that the trainer's own ranks have."""
    timeout = timedelta(seconds=60)
    store, *_ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, size, timeout=timeout))
    store = dist.PrefixStore(GROUP, store)
    group, _ = c10d._new_process_group_helper(
        size, 0, [], dist.Backend(backend), store, GROUP, timeout=timeout
    )
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    return group


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    url, port, backend, rounds = sys.argv[1:]
    server, calls = Cluster(port=urlsplit(url).port), ThreadPoolExecutor(1)
    size = 1 + server.call("/get_weight_version")[1]["ranks"]
    place = {"master_address": "127.0.0.1", "master_port": int(port), "rank_offset": 1, "world_size": size}
    joining = calls.submit(
        server.call, "/init_weights_update_group", place | {"group_name": GROUP, "backend": backend}
    )
    group = form_group(port, size, backend)
    assert joining.result()[1]["success"]
    for each in json.loads(rounds):
        tensors = load_file(f"{each['folder']}/model.safetensors", "cuda" if backend == "nccl" else "cpu")
        assert server.call("/pause_generation", {"mode": "retract"})[0] == 200
        for start in range(0, len(tensors), BUCKET):
            names = list(tensors)[start : start + BUCKET]
            bucket = [tensors[name] for name in names]
            prefix = each.get("prefix", "") if each.get("only", start) == start else ""
            body = {
                "names": [prefix + name for name in names],
                "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket],
                "shapes": [tensor.shape for tensor in bucket],
                "group_name": GROUP,
                "weight_version": each["version"],
                "flush_cache": False,
                "load_format": each.get("format"),
            }
            updating = calls.submit(server.call, "/update_weights_from_distributed", body)
            if each.get("format"):
                bucket = [torch.cat([tensor.flatten().view(torch.uint8) for tensor in bucket])]
            for tensor in bucket:
                dist.broadcast(tensor, 0, group)
                if each.get("dies") and start:
                    os._exit(3)
            status, reply = updating.result()
            print(each["version"], status, reply["message"], flush=True)
        status, reply = server.call("/continue_generation", {})
        assert status == each.get("continues", 200), reply
    assert server.call("/destroy_weights_update_group", {"group_name": GROUP})[1]["success"]


if __name__ == "__main__":
    main()
