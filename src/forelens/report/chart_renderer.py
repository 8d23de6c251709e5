"""Turn Vega-Lite specifications into SVG and PNG. `plots` runs this file as a process of its own.

The renderer's JavaScript engine aborts its whole process when it fails, as under `ulimit -v`.
"""

import json
import pickle
import sys

# About 430 dots an inch at the width of a paper's column.
PNG_SCALE = 4

if __name__ == "__main__":
    import vl_convert

    svgs = map(vl_convert.vegalite_to_svg, json.load(sys.stdin))
    images = [(svg, vl_convert.svg_to_png(svg, scale=PNG_SCALE)) for svg in svgs]
    pickle.dump(images, sys.stdout.buffer)
