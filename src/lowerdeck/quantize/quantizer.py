STATIC_MODES = ("int8", "int16x8")


class Calibration:
    def __init__(self, *a):
        pass


def quantize_graph(*a):
    return None
