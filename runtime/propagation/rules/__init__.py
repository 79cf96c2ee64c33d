"""How cumulants pass each kind of vertex: one file for each rule. `lowering.RULES` lists them."""
