"""Classes that vLLM's own processes load."""

import json
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector


class Extension:
    def add(self, left, right=0):
        return [self.rank, left + right]

    def hidden(self):
        return "must not be reachable"


class TicketConnector(ExampleConnector):
    """vLLM's file connector, but like a real one, it gives the cache only for prefill's ticket."""

    def request_finished(self, request, block_ids):
        record = {
            "made": request.num_output_tokens,
            "loaded": getattr(request, "loaded", 0),
            "params": request.kv_transfer_params,
        }
        with Path(self._storage_path, "finished.jsonl").open("a") as file:
            print(json.dumps(record), file=file)
        if not (request.kv_transfer_params or {}).get("do_remote_decode"):
            return False, None
        return False, {"do_remote_prefill": True, "ticket": self._ticket(request)}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if (request.kv_transfer_params or {}).get("ticket") != self._ticket(request):
            return 0, False
        request.loaded, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        return request.loaded, is_async

    def _ticket(self, request):
        return sum(position * token for position, token in enumerate(request.prompt_token_ids))
