"""Reads objdump's listing of Arm code, and fails if the loop of a product's tile keeps a vector on the stack."""

import re
import sys

SMALLEST_TILE = 8  # Multiply-adds in one turn of a loop.
INSTRUCTION = re.compile(r"^ +([0-9a-f]+):\t(.*)$", re.MULTILINE)
BRANCH = re.compile(r"(?:b|b\.\w+|[ct]bn?z)\t(?:.*, )?([0-9a-f]+) <")
MULTIPLY_ADD = re.compile(r"(?:f?mla|smull)\tv")
VECTOR_ON_STACK = re.compile(r"(?:ld|st)\w+\tq.*\[(?:sp|x29)")


def straight_loops(function):
    """The instructions of each loop that has no branch inside."""
    run = []
    for address, instruction in INSTRUCTION.findall(function):
        run.append((int(address, 16), instruction))
        if branch := BRANCH.match(instruction):
            target = int(branch[1], 16)
            if target >= run[0][0]:
                yield [instruction for address, instruction in run if address >= target]
            run = []


tiles = spilling = 0
for function in sys.stdin.read().split("\n\n"):
    name = function.partition("\n")[0]
    for loop in straight_loops(function):
        sums = sum(bool(MULTIPLY_ADD.match(instruction)) for instruction in loop)
        spills = sum(bool(VECTOR_ON_STACK.match(instruction)) for instruction in loop)
        if sums >= SMALLEST_TILE and re.search("product_band|convolution|convolve|differentiate", name):
            tiles += 1
            if spills:
                spilling += 1
                print(f"{spills} spills beside {sums} multiply-adds in {name[:200]}")
print(f"{spilling} of {tiles} tile loops spill.")
sys.exit(spilling > 0 or tiles == 0)
