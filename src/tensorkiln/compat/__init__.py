"""Other tools' interfaces, translated onto `tensorkiln.build` and `tensorkiln.load`.

The public modules are `tensorkiln.compat.tensorrt` and `tensorkiln.compat.trt_convert`.
"""
