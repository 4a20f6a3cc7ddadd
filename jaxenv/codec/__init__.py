"""x265 and its containers: pictures and QP maps in, bytes out. Knows no environment."""
