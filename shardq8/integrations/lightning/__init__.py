"""Lightning comes under several import names, so the code here is in mixins that import none."""
