// From scores to the best few. `threshold` or `classify` lists the candidates, and `select_best` picks from them.
struct alignas(16) Box {
  float x1, y1, x2, y2;
};

// For each image, `capacity` keys, and `rows` boxes and labels. There are no boxes for a classifier, and labels
// only where the model gives them.
struct Candidates {
  unsigned* counts;
  uint64* keys;
  Box* boxes;
  int* labels;
  int64 capacity, rows, classes;
};

// A larger key is a better score, or the same score and an earlier place. NaN is the worst, and 0 is no key.
DEVICE uint64 key_of(float score, unsigned place) {
  const unsigned bits = score == score ? __float_as_uint(score) : ~0u;
  return uint64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~place;
}

DEVICE float score_of(uint64 key) {
  const unsigned bits = key >> 32;
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
DEVICE bool is_finite(float x) { return fabsf(x) <= 3.402823466e38f; }

// As `Columns` in vision/heads/columns.py has them.
enum Coding { CORNERS, CENTRES, OFFSETS, CELLS };
enum Activation { NONE, SIGMOID, SOFTMAX, GEOMETRIC };

struct Threshold {
  Candidates found;
  View boxes, scores, objectness, labels;
  const float* priors;
  int64 images, first_row, rows, coding, activation, multi_label;
  double unit[2], variances[2], least;
};

DEVICE Box decoded(const Threshold& job, int64 image, int64 row) {
  float ends[2][2];
  for (int axis = 0; axis < 2; ++axis) {
    float first = job.boxes.at(image, row, axis), second = job.boxes.at(image, row, axis + 2);
    if (job.priors) {
      const float centre = job.priors[4 * row + axis], size = job.priors[4 * row + axis + 2];
      first = centre + times(job.coding == CELLS ? tanhf(first) : times(first, float(job.variances[0])), size);
      second = job.coding == CELLS ? sigmoid(second) : times(size, expf(times(second, float(job.variances[1]))));
    }
    ends[0][axis] = times(job.coding == CORNERS ? first : first - second / 2, float(job.unit[axis]));
    ends[1][axis] = times(job.coding == CORNERS ? second : first + second / 2, float(job.unit[axis]));
  }
  return {ends[0][0], ends[0][1], ends[1][0], ends[1][1]};
}

__device__ __noinline__ float power(float x, float exponent) { return powf(x < 0 ? 0 : x, exponent); }

DEVICE void threshold_row(const Threshold& job, int64 image, int64 row) {
  const Candidates& found = job.found;
  const int classes = found.classes;
  const auto given = [&](int label) { return job.scores.at(image, row, label); };
  const float least = job.least;
  float objectness = job.objectness.address ? job.objectness.at(image, row) : 1, largest = 0, sum = 0;
  if (job.activation == GEOMETRIC) objectness = power(objectness, 0.6f);
  if (job.activation == SOFTMAX) {
    largest = given(classes);
    ROLLED for (int label = 0; label < classes; ++label) largest = fmaxf(largest, given(label));
    ROLLED for (int label = 0; label <= classes; ++label) sum += expf(given(label) - largest);
  }
  const auto score = [&](int label) {
    float x = given(label);
    if (job.activation == SIGMOID) x = sigmoid(x);
    if (job.activation == SOFTMAX) x = expf(x - largest) / sum;
    if (job.activation == GEOMETRIC) x = power(x, 0.4f);
    return times(x, objectness);
  };

  float best = score(0);
  int best_label = 0;
  const auto consider = [&](int label, float x) {
    if (x > best || (job.multi_label ? best != best : x != x)) best = x, best_label = label;
  };
  if (job.activation == NONE && job.scores.type == FLOAT32) {
#pragma unroll 16
    for (int label = 1; label < classes; ++label) consider(label, times(job.scores.at<true>(image, row, label), objectness));
  } else {
    ROLLED for (int label = 1; label < classes; ++label) consider(label, score(label));
  }
  if (!(best > least)) return;

  const Box box = decoded(job, image, row);
  if (!(is_finite(box.x1) && is_finite(box.y1) && is_finite(box.x2) && is_finite(box.y2))) return;
  const int64 place = job.first_row + row;
  if (job.labels.address) {
    const float label = job.labels.at(image, row);
    if (!(label >= 0)) return;
    found.labels[image * found.rows + place] = label;
  }
  found.boxes[image * found.rows + place] = box;
  ROLLED for (int label = job.multi_label ? 0 : best_label; label < (job.multi_label ? classes : best_label + 1); ++label)
    if (const float x = score(label); x > least)
      found.keys[image * found.capacity + atomicAdd(found.counts + image, 1u)] = key_of(x, place * classes + label);
}

KERNEL threshold(const Threshold job) {
  OVER_GRID(place, job.images * job.rows) threshold_row(job, place / job.rows, place % job.rows);
}

struct Classify {
  Candidates found;
  View scores;
  int64 skipped, independent;  // classes to leave out at the start; whether each class has its own sigmoid
  double least;
};

// A block for each image. Scores that are not yet probabilities become them.
KERNEL classify(const Classify job) {
  const int64 image = blockIdx.x, count = job.skipped + job.found.classes;
  const auto add = [](float a, float b) { return a + b; };
  const auto larger = [](float a, float b) { return a > b || a != a ? a : b; };
  float high = job.scores.at(image, 0), negated_low = -high, sum = 0, powers = 0;
  OVER_BLOCK(i, count) {
    const float x = job.scores.at(image, i);
    high = larger(high, x), negated_low = larger(negated_low, -x), sum += x;
  }
  high = across_block(high, larger), negated_low = across_block(negated_low, larger), sum = across_block(sum, add);
  OVER_BLOCK(i, count) powers += expf(job.scores.at(image, i) - high);
  powers = across_block(powers, add);
  const bool ready = negated_low <= 0 && (job.independent ? high <= 1 : fabsf(sum - 1) < 0.02f);
  OVER_BLOCK(label, job.found.classes) {
    float x = job.scores.at(image, job.skipped + label);
    x = ready ? x : job.independent ? sigmoid(x) : expf(x - high) / powers;
    job.found.keys[image * job.found.capacity + label] = x < float(job.least) ? 0 : key_of(x, label);
  }
  if (threadIdx.x == 0) job.found.counts[image] = job.found.classes;
}

DEVICE float area(float width, float height) { return times(fmaxf(width, 0), fmaxf(height, 0)); }

DEVICE float overlap(const Box& a, const Box& b) {
  const float shared = area(fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1), fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1));
  return shared / fmaxf(area(a.x2 - a.x1, a.y2 - a.y1) + area(b.x2 - b.x1, b.y2 - b.y1) - shared, 1e-12f);
}

// For each image, `records` has a row that starts with their number, and `limit` rows of a box, a score, a label
// and the extras.
struct Select {
  Candidates found;
  View extras;
  float* records;
  int64 extra_count, limit, agnostic;
  double iou;
};

// A block for each image. One pass over the keys drops those that the last pick suppresses, and finds the next.
KERNEL select_best(const Select job) {
  const Candidates& found = job.found;
  const int64 image = blockIdx.x, width = 6 + job.extra_count, count = found.counts[image];
  const unsigned classes = found.classes;
  uint64* keys = found.keys + image * found.capacity;
  const Box* boxes = found.boxes + image * found.rows;
  float* records = job.records + image * (job.limit + 1) * width;
  const auto row_of = [&](uint64 key) { return ~unsigned(key) / classes; };
  const auto label_of = [&](uint64 key) {
    return found.labels ? found.labels[image * found.rows + row_of(key)] : int(~unsigned(key) % classes);
  };
  uint64 picked = 0;
  Box box{};
  int label = 0, kept = 0;
  while (kept < job.limit) {
    const bool suppresses = picked && job.iou < 1;
    uint64 best = 0;
    OVER_BLOCK(i, count) {
      const uint64 key = keys[i];
      if (!key) continue;
      const bool rival = suppresses && (job.agnostic || label_of(key) == label);
      if (key == picked || (rival && overlap(box, boxes[row_of(key)]) > float(job.iou))) keys[i] = 0;
      else if (key > best) best = key;
    }
    picked = across_block(best, [](uint64 a, uint64 b) { return a > b ? a : b; });
    if (!picked) break;
    label = label_of(picked);
    if (found.boxes) box = boxes[row_of(picked)];
    float* record = records + ++kept * width;
    if (threadIdx.x == 0) {
      record[0] = box.x1, record[1] = box.y1, record[2] = box.x2, record[3] = box.y2;
      record[4] = score_of(picked), record[5] = label;
    }
    OVER_BLOCK(i, job.extra_count) record[6 + i] = job.extras.at(image, row_of(picked), i);
  }
  if (threadIdx.x == 0) records[0] = kept;
}
