"""HLO itself: the module type, the opcode table, the readers, the verifier, the printer and the canonical form."""
