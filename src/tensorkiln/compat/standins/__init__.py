"""Stand-ins for the calls with which scripts move memory, for machines that lack the real packages or a GPU.

Every copy is complete when it returns, so streams and events have nothing to order.
"""
