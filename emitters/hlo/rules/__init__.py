"""The shape rules that the opcode table refers to.

A rule checks an instruction's operands and attributes, and returns the shape that the instruction must have. The
verifier compares that with the shape as written, and the text reader uses it where no shape is written; there
`instruction.shape` is None. The verifier has already checked the number of operands, and it prefixes each refusal with
the instruction's name and opcode.
"""
