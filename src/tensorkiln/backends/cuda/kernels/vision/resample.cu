// From uint8 frames of any sizes to a batch of the network's input. See vision/taps.py for the arithmetic.
struct alignas(8) Tap {
  int index, weight;
};

// The result's pixels from `start` to `start + length` each have `count` taps, stored as [count, length].
struct Axis {
  int64 taps, count, start, length;  // `taps` is an offset from the table of frames
};

struct Frame {
  const uint8* pixels;
  int64 strides[2], channel_stride, rows_first;  // along x and y
  Axis axes[2];
};

struct Resample {
  const Frame* frames;
  const char* levels;  // [channels, 256] of the input's type: what each value of a pixel becomes
  char* input;
  int64 images, height, width, channels, channels_first, element_bytes, grey;
  int64 first_half, first_shift, first_most, term_shift, last_half, last_shift;
};

template <class T> DEVICE void copy_element(char* to, int64 i, const char* from, int64 j) { ((T*)to)[i] = ((const T*)from)[j]; }

KERNEL resample(const Resample job) {
  const unsigned area = job.height * job.width;
  OVER_GRID(place, job.images * area) {
    const unsigned image = unsigned(place) / area, pixel = unsigned(place) % area;
    const Frame& frame = job.frames[image];
    const int x = pixel % unsigned(job.width) - frame.axes[0].start, y = pixel / unsigned(job.width) - frame.axes[1].start;
    const bool inside = x >= 0 && x < frame.axes[0].length && y >= 0 && y < frame.axes[1].length;
    int totals[4] = {};
    if (inside) {
      const int along = !frame.rows_first;
      const Axis first = frame.axes[along], second = frame.axes[!along];
      const int64 first_stride = frame.strides[along], second_stride = frame.strides[!along], step = frame.channel_stride;
      const Tap* first_taps = (const Tap*)((const char*)job.frames + first.taps) + (along ? y : x);
      const Tap* second_taps = (const Tap*)((const char*)job.frames + second.taps) + (along ? x : y);
      for (int j = 0; j < second.count; ++j) {
        const Tap outer = second_taps[j * second.length];
        const uint8* line = frame.pixels + outer.index * second_stride;
        int sums[4] = {};
        for (int i = 0; i < first.count; ++i) {
          const Tap inner = first_taps[i * first.length];
#pragma unroll
          for (int c = 0; c < 4; ++c)
            if (c < job.channels) sums[c] += line[inner.index * first_stride + c * step] * inner.weight;
        }
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const int passed = clamped((sums[c] + int(job.first_half)) >> job.first_shift, 0, job.first_most);
          totals[c] += passed * outer.weight >> job.term_shift;
        }
      }
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (c >= job.channels) break;
      const int level = c * 256 + (inside ? clamped((totals[c] + int(job.last_half)) >> job.last_shift, 0, 255) : job.grey);
      const int64 to = job.channels_first ? (image * job.channels + c) * area + pixel : place * job.channels + c;
      if (job.element_bytes == 4) copy_element<int>(job.input, to, job.levels, level);
      else if (job.element_bytes == 2) copy_element<short>(job.input, to, job.levels, level);
      else if (job.element_bytes == 1) copy_element<char>(job.input, to, job.levels, level);
      else copy_element<int64>(job.input, to, job.levels, level);
    }
  }
}
