"""Every private API of torch that gradviz uses, and every patch. A new release can break only these."""
