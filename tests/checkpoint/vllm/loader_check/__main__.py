"""Reads one JSON request from each line of standard input, and writes one line of JSON for each.

A request holds the arguments of `check_directory`. The first line of output describes the vLLM installation.
"""

import argparse
import json
import os
import sys
import tempfile

from loader_check.simulated_platform import COMPUTE_CAPABILITIES, disable_network, simulate_gpu


def serve_requests(output):
    import vllm
    from loader_check.loading import check_directory
    from vllm.model_executor.models import ModelRegistry

    installation = {"version": vllm.__version__, "architectures": sorted(ModelRegistry.get_supported_archs())}
    print(json.dumps(installation), file=output, flush=True)
    for line in sys.stdin:
        print(json.dumps(check_directory(**json.loads(line))), file=output, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", choices=COMPUTE_CAPABILITIES)
    gpu = parser.parse_args().gpu
    with tempfile.TemporaryDirectory() as cache_directory, os.fdopen(os.dup(1), "w") as output:
        # Whatever vLLM prints goes to standard error.
        os.dup2(2, 1)
        disable_network(cache_directory)
        simulate_gpu(gpu)
        serve_requests(output)


if __name__ == "__main__":
    main()
