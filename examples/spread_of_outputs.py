"""How far noise on an image moves the outputs of an ONNX classifier.

python examples/spread_of_outputs.py classifier.onnx cat.jpg --noise 0.1 --mean 0.485 0.456 0.406 --std 0.225
"""

import argparse

import numpy as np
from PIL import Image

import cumulantnet as cn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="an ONNX file that takes images, with the channels first or last")
parser.add_argument("image")
parser.add_argument("--noise", type=float, default=0.1, help="its standard deviation, for pixels in [0, 1]")
parser.add_argument("--mean", type=float, nargs="+", default=0.0, help="what the model wants taken from each channel")
parser.add_argument("--std", type=float, nargs="+", default=1.0, help="and the result divided by")
options = parser.parse_args()

model = cn.load_model(options.model)
if len(model.input_shape or ()) != 3:
    parser.error(f"the model takes samples of shape {model.input_shape}, which are no images")
channel_axis = 0 if model.input_shape[0] in (1, 3) else 2
height, width, channels = np.roll(model.input_shape, 2 - channel_axis)

image = Image.open(options.image).convert("RGB" if channels == 3 else "L").resize((width, height))
pixels = (np.atleast_3d(image) / 255 - options.mean) / options.std
noise = np.broadcast_to(np.divide(options.noise, options.std), pixels.shape)
x = cn.noisy(*(np.moveaxis(array, 2, channel_axis)[None].astype(np.float32) for array in (pixels, noise)))

clean = model(x.mean.reshape(1, *model.input_shape))[0]
result = cn.predict(model, x)
low, high = result.quantile([0.05, 0.95])[:, 0]
columns = clean, result.mean[0], result.cov[0].diagonal().sqrt(), low, high, result.probabilities[0]

print("output   clean    mean     std      5%     95%  chance of being the largest")
for output, (*figures, chance) in enumerate(zip(*columns, strict=True)):
    print(f"{output:6}" + "".join(f"{figure:8.3f}" for figure in figures) + f"  {chance:6.1%}")
print(f"By {result.method[0]}. The mean is off by about {result.error[0]:.3f} standard deviations.")
