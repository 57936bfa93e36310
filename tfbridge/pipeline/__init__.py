"""The parts of a pipeline, the wrappers around them, and the runner that makes one pass.

    Order  ->  Source[T]  ->  Decoder  ->  Stage, Stage, ...
    sample     checked        a batch      collation, the user's functions,
    numbers    payloads       of arrays    finishing on a device

Start with `protocols.py` and `runner.py`. `Order` is in `plan/orders.py`.

    What a pipeline is        definition, protocols, recipe, outputs
    Reading and decoding      record_source, field_parser, field_decoders, batch_builder
    After the decoder         batching, stages, device_maps
    Running a pass            runner, grouping, advising, preloading
    Where its time goes       timing, waiting
    Saved states and edits    checkpoint, watch
"""
