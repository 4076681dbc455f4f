"""`pdserve bench transfer`"""
