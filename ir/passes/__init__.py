"""The rewrites that both back ends share, and the proof that a batch's rows are independent."""
