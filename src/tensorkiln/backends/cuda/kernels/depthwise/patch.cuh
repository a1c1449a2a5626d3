// The sums of a depthwise convolution, tiled in registers. A thread computes a patch of TALL × WIDE pixels, for V channels.
//
// It reads each line of the patch's input once, AHEAD lines before it is used, and adds that to every line of outputs whose
// window holds it. A line of outputs is stored as soon as it is whole. Neighbouring patches share their halos through L1.
// With a dilation, the pixels of a patch lie that far apart, so that they still share their inputs.
#pragma once
#include "bytes.cuh"

template <class S> struct Patch {
  static constexpr bool INTEGERS = typename S::Sum(0.5) == 0;
  static constexpr int V = S::CHANNELS;
  static constexpr int LINES = (S::TALL - 1) * S::STRIDE_Y + S::TAPS_Y, PIXELS = (S::WIDE - 1) * S::STRIDE_X + S::TAPS_X;
  static constexpr int GROUPS = INTEGERS ? (S::TAPS_X + 3) / 4 : S::TAPS_X;  // of taps that one instruction multiplies

  typedef Vector<typename S::Operand, V> Line[PIXELS];
  typedef Vector<typename S::Operand, INTEGERS ? 4 * V : V> Taps[GROUPS];
  typedef typename S::Sum Sum;
  typedef Sum Operands[PIXELS][V], Sums[S::WIDE][V];

  const S& step;
  int image, y, x, run;

  template <int SIZE, int DILATION> static INLINE int origin(int patch) {
    return quotient<DILATION>(patch) * DILATION * SIZE + modulus<DILATION>(patch);
  }

  // Patches are numbered along lines, and then down each image.
  static INLINE Patch at(const S& step, int number, int run) {
    int band = quotient(number, step.patches_across()), image = quotient(band, step.patches_down());
    return {step, image, origin<S::TALL, S::DILATION_Y>(band - image * step.patches_down()),
            origin<S::WIDE, S::DILATION_X>(number - band * step.patches_across()), run};
  }

  INLINE void load_taps(Taps& to, int line) const {
    UNROLL for (int group = 0; group < GROUPS; ++group) to[group].load(step.weights(line, group, run));
  }

  INLINE void load_line(Line& to, int line) const {
    UNROLL for (int i = 0; i < PIXELS; ++i) {
      if (i % S::STRIDE_X >= S::TAPS_X) continue;
      Piece from = step.source(image, y * S::STRIDE_Y, x * S::STRIDE_X, run, line * S::DILATION_Y, i * S::DILATION_X);
      load_or_fill(to[i], from, step.padding());
    }
  }

  // In int8, an operand is one channel of four neighbouring pixels. Those past the window meet weights of zero.
  // The compiler drops the operands that no window starts at.
  static INLINE void unpack(Operands& to, const Line& line) {
    if constexpr (INTEGERS) {
      UNROLL for (int e = 0; e < V; e += 4) {
        uint32 one[PIXELS + 5] = {}, two[PIXELS + 4][2], four[PIXELS + 2][4];
        UNROLL for (int i = 0; i < PIXELS; ++i)
          if (i % S::STRIDE_X < S::TAPS_X) one[i] = word(line[i], e / 4);
        UNROLL for (int i = 0; i < PIXELS + 4; i += S::STRIDE_X == 1 || S::STRIDE_X % 2 == 0 ? 2 : 1)
          two[i][0] = pick_bytes<0x5140>(one[i], one[i + 1]), two[i][1] = pick_bytes<0x7362>(one[i], one[i + 1]);
        UNROLL for (int i = 0; i < PIXELS + 2; i += S::STRIDE_X == 1 || S::STRIDE_X % 2 == 0 ? 2 : 1)
          UNROLL for (int c = 0; c < 2; ++c) {
            four[i][2 * c] = pick_bytes<0x5410>(two[i][c], two[i + 2][c]);
            four[i][2 * c + 1] = pick_bytes<0x7632>(two[i][c], two[i + 2][c]);
          }
        UNROLL for (int i = 0; i < PIXELS; i += S::STRIDE_X % 2 ? 1 : 2)
          UNROLL for (int c = 0; c < 4; ++c) {
            if (S::STRIDE_X == 1 && i % 2) four[i][c] = pick_bytes<0x6321>(four[i - 1][c], S::TAPS_X < 4 ? 0 : four[i + 1][c]);
            to[i][e + c] = four[i][c];
          }
      }
    } else {
      UNROLL for (int i = 0; i < PIXELS; ++i)
        UNROLL for (int e = 0; e < V; ++e)
          if (i % S::STRIDE_X < S::TAPS_X) to[i][e] = element(line[i], e);
    }
  }

  static INLINE void multiply(Sums& sums, const Operands& line, const Taps& taps) {
    UNROLL for (int group = 0; group < GROUPS; ++group)
      UNROLL for (int e = 0; e < V; ++e) {
        Sum weight;
        if constexpr (INTEGERS) weight = word(taps[group], e); else weight = element(taps[group], e);
        UNROLL for (int i = 0; i < S::WIDE; ++i) {
          if constexpr (INTEGERS)
            sums[i][e] = dot_bytes(line[i * S::STRIDE_X + 4 * group][e], weight, sums[i][e]);
          else
            sums[i][e] = fmaf(line[i * S::STRIDE_X + group][e], weight, sums[i][e]);
        }
      }
  }

  // Calls `whole(line, sums)` for each line of outputs. `taps` are those of the whole window.
  template <class F> INLINE void convolve(const Taps* taps, F& whole) const {
    Line lines[LINES];
    Sums sums[S::TALL] = {};
    from_line<-S::AHEAD>(lines, taps, sums, whole);
  }

  // The next two are loops. Written as such they would be too long to unroll, and the arrays would not stay in registers.
  template <int LINE, class F> INLINE void from_line(Line* lines, const Taps* taps, Sums* sums, F& whole) const {
    constexpr int NEXT = LINE + S::AHEAD;
    if constexpr (NEXT < LINES && NEXT % S::STRIDE_Y < S::TAPS_Y) load_line(lines[NEXT], NEXT);
    if constexpr (LINE >= 0 && LINE % S::STRIDE_Y < S::TAPS_Y) {
      Operands line;
      unpack(line, lines[LINE]);
      from_output<LINE, 0>(line, taps, sums, whole);
    }
    if constexpr (LINE + 1 < LINES) from_line<LINE + 1>(lines, taps, sums, whole);
  }

  template <int LINE, int OUT, class F> static INLINE void from_output(const Operands& line, const Taps* taps, Sums* sums, F& whole) {
    constexpr int TAP = LINE - OUT * S::STRIDE_Y;
    if constexpr (TAP >= 0 && TAP < S::TAPS_Y) multiply(sums[OUT], line, taps[TAP]);
    if constexpr (TAP == S::TAPS_Y - 1) whole(OUT, sums[OUT]);
    if constexpr (OUT + 1 < S::TALL) from_output<LINE, OUT + 1>(line, taps, sums, whole);
  }

  // For a window whose weights the registers cannot hold. The patch is one line.
  INLINE void convolve_in_loop(Sums& sums) const {
    Line line;
    load_line(line, 0);
    _Pragma("unroll 1") for (int tap = 0; tap < S::TAPS_Y; ++tap) {
      Taps taps;
      Operands operands;
      load_taps(taps, tap);
      unpack(operands, line);
      if (tap + 1 < S::TAPS_Y) load_line(line, tap + 1);
      multiply(sums, operands, taps);
    }
  }
};
