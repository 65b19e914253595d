def recognises(survey):
    return False
