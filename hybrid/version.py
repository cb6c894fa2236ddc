"""The toolkits that PyTorch scripts ask after. hybrid uses neither."""

__all__ = ["cuda", "hip"]

cuda = hip = None
