"""The parts of a pipeline, the wrappers around them, and the runner that makes one pass.

    Order  ->  Source[T]  ->  Decoder  ->  Stage, Stage, ...
    sample     checked        a batch      collation, the user's functions,
    numbers    payloads       of arrays    finishing on a device

Start with `protocols.py` and `runner.py`. `Order` is in `plan/orders.py`.
"""
