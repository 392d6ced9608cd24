"""`irconv reduce`: shrinks a model whose build fails."""
