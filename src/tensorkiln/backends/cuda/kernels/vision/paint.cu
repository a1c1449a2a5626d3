// From planes of [count, height, width] to a value for each pixel: a mask, a label map or an image.

// Where the source's columns or rows from `start` on lie in the planes, as `Placement.grid` has it.
struct Grid {
  int64 start, length, size;
  double window, gain, inner, scale;

  DEVICE double centre(int64 i) const { return times(times(start + i + 0.5 - window, gain) + inner, scale); }
};

struct Neighbours {
  int first, second;
  float weight;  // of the second

  DEVICE Neighbours(double centre, int size) {
    const float place = centre - 0.5, whole = floorf(place);
    first = clamped(whole, 0, size - 1), second = clamped(whole + 1, 0, size - 1), weight = place - whole;
  }
  DEVICE float mix(float a, float b) const { return times(a, 1 - weight) + times(b, weight); }
};

template <class Plane> DEVICE float sample(Plane plane, const Neighbours& x, const Neighbours& y) {
  const auto column = [&](int at) { return y.mix(plane(y.first, at), plane(y.second, at)); };
  return x.mix(column(x.first), column(x.second));
}

struct Mask {
  View prototypes;
  int64 image, count;
  Grid x, y;
  const float* weights;
  uint8* mask;
};

KERNEL paint_mask(const Mask job) {
  const auto plane = [&](int row, int column) {
    float sum = 0;
    ROLLED for (int i = 0; i < job.count; ++i) sum += job.weights[i] * job.prototypes.at(job.image, i, row, column);
    return sum;
  };
  OVER_GRID(pixel, job.y.length * job.x.length) {
    const Neighbours x(job.x.centre(pixel % job.x.length), job.x.size), y(job.y.centre(pixel / job.x.length), job.y.size);
    job.mask[pixel] = sample(plane, x, y) > 0;
  }
}

enum Reading { FOREGROUND, INTERPOLATED, NEAREST };

struct LabelMap {
  View planes;
  int64 image, count;
  Grid x, y;
  int64 reading;
  unsigned* are_logits;
  short* labels;
};

// Ahead of `paint_labels`, for a single plane: it holds logits unless all of it lies from 0 to 1.
KERNEL find_logits(const LabelMap job) {
  OVER_GRID(i, job.y.size * job.x.size) {
    const float x = job.planes.at(job.image, 0, i / job.x.size, i % job.x.size);
    if (!(x >= 0 && x <= 1)) *job.are_logits = 1;
  }
}

KERNEL paint_labels(const LabelMap job) {
  OVER_GRID(pixel, job.y.length * job.x.length) {
    const double across = job.x.centre(pixel % job.x.length), down = job.y.centre(pixel / job.x.length);
    if (across < 0 || across > job.x.size || down < 0 || down > job.y.size) {
      job.labels[pixel] = -1;
      continue;
    }
    const Neighbours x(across, job.x.size), y(down, job.y.size);
    const int column = clamped(across, 0, job.x.size - 1), row = clamped(down, 0, job.y.size - 1);
    const auto score = [&](int label) {
      const auto plane = [&](int i, int j) { return job.planes.at(job.image, label, i, j); };
      return job.reading == NEAREST ? plane(row, column) : sample(plane, x, y);
    };
    float best = score(0);
    int chosen = job.reading == FOREGROUND ? best > (*job.are_logits ? 0 : 0.5f) : job.count == 1 ? int(best) : 0;
    ROLLED for (int label = 1; label < job.count && best == best; ++label) {
      const float next = score(label);
      if (next > best || (next != next && job.reading == NEAREST)) chosen = label;
      if (!(next <= best)) best = next;
    }
    job.labels[pixel] = chosen;
  }
}

struct Image {
  View planes;
  int64 images, count, height, width;
  double black, span;
  uint8* pixels;  // [images, height, width, count]
};

KERNEL paint_image(const Image job) {
  OVER_GRID(pixel, job.images * job.height * job.width) {
    const int64 line = pixel / job.width;
    ROLLED for (int c = 0; c < job.count; ++c) {
      const float x = job.planes.at(line / job.height, c, line % job.height, pixel % job.width);
      const float level = fminf(fmaxf((x - float(job.black)) / float(job.span), 0), 1);
      job.pixels[pixel * job.count + c] = job.planes.type == UINT8 ? x : rintf(times(level, 255.0f));
    }
  }
}
