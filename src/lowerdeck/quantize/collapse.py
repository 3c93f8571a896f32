def check_for_collapse(*a):
    pass
