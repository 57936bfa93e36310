"""A gRPC server on loopback for the one call with which gcsfs asks for a bucket's layout.

It prints its port, then a line for each call.
"""

from concurrent.futures import ThreadPoolExecutor

import grpc


def layout(request, context):
    print("asked", flush=True)
    return b""


methods = {"GetStorageLayout": grpc.unary_unary_rpc_method_handler(layout)}
service = grpc.method_handlers_generic_handler("google.storage.control.v2.StorageControl", methods)
server = grpc.server(ThreadPoolExecutor(2), handlers=[service])
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(port, flush=True)
server.wait_for_termination()
