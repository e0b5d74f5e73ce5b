// Takes the central crop of a photograph as the Python reader does: upright, on white, and with Pillow's bicubic
// filter.

// A larger photograph is first shrunk by the browser, which keeps it within a phone's memory.
const WORKING_SIDE = 1600;

function cubic(distance) {
  const x = Math.abs(distance);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

// Resizes the central `span` pixels of each row to `side`, and transposes. Calling it twice resizes both axes.
function resized({ data, width, height }, span, side) {
  const out = new ImageData(height, side), step = span / side, reach = Math.max(step, 1);
  for (let x = 0; x < side; x++) {
    const centre = (width - span) / 2 + (x + 0.5) * step;
    const first = Math.max(Math.round(centre - 2 * reach), 0), end = Math.min(Math.round(centre + 2 * reach), width);
    const weights = Array.from({ length: end - first }, (_, at) => cubic((first + at + 0.5 - centre) / reach));
    const total = weights.reduce((sum, weight) => sum + weight);
    for (let y = 0; y < height; y++) {
      for (let channel = 0; channel < 4; channel++) {
        let sum = 0;
        for (let at = 0; at < weights.length; at++) sum += weights[at] * data[4 * (y * width + first + at) + channel];
        out.data[4 * (x * height + y) + channel] = sum / total;
      }
    }
  }
  return out;
}

// Returns the square as ImageData, and as the model's input: RGB from 0 to 255.
export async function middleOf(file, { side, middle }) {
  const options = { imageOrientation: "from-image", colorSpaceConversion: "none" };
  const bitmap = await createImageBitmap(file, options).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read. Give a JPEG, PNG or WebP file.`);
  });
  const scale = Math.min(WORKING_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((length) => Math.max(Math.round(length * scale), 1));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" }).fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  const span = middle * Math.min(width, height);
  const square = resized(resized(context.getImageData(0, 0, width, height), span, side), span, side);
  return { square, pixels: Float32Array.from(square.data.filter((_, at) => at % 4 < 3)) };
}
