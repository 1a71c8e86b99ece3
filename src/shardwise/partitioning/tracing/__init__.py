"""From a Python kernel to jaxprs: at global shapes, and for the blocks of one device."""
