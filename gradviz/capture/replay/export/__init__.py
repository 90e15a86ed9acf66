def write(*a):
    raise NotImplementedError
