// Plain forms of common.cuh, and a main loop that does on one thread what a whole grid does.
#define INLINE inline
#define UNROLL
#define __global__
#define __launch_bounds__(threads, blocks)
#define __cluster_dims__(blocks)

typedef signed char int8;
typedef unsigned char uint8;
typedef int int32;
typedef unsigned uint32;
typedef long long int64;
typedef unsigned long long uint64;
typedef float float32;
typedef _Float16 float16;

extern "C" float expf(float), erff(float), tanhf(float), log1pf(float), rintf(float), floorf(float);
extern "C" float fminf(float, float), fmaxf(float, float), fmaf(float, float, float), fabsf(float);

struct Piece {
  const void* address;
  bool inside;
};

constexpr struct { int x; } blockIdx{0};
inline void wait_for_inputs() {}
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int quotient(int a, int b) { return uint32(a) / uint32(b); }
inline int modulus(int a, int b) { return uint32(a) % uint32(b); }
template <int B> int quotient(int a) { return quotient(a, B); }
template <int B> int modulus(int a) { return modulus(a, B); }
inline int floor_divide(int a, int b) { return a / b - (a % b < 0); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float16 narrow(float x) { return x; }
inline float widen(float16 x) { return x; }
inline float larger(float a, float b) { return a > b || a != a ? a : b; }
inline float smaller(float a, float b) { return -larger(-a, -b); }
inline float level(float x) { return rintf(fminf(fmaxf(x, -128), 127)); }
inline int8 saturate(float x) { return level(x); }
inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
inline float quick_tanh(float x) { return tanhf(x); }
inline float mish(float x) { return x * tanhf(log1pf(expf(x))); }
template <class T> T read(const T* p) { return *p; }
template <class T, class U> void write(T* p, U x) { *p = x; }

template <int BYTES> void require_aligned(const void* p) {
  if (uint64(p) % (BYTES < 16 ? BYTES : 16)) __builtin_trap();
}

template <class T, int N> struct Vector {
  T all[N];
  void load(const T* p) {
    require_aligned<sizeof all>(p);
    __builtin_memcpy(all, p, sizeof all);
  }
  void stream(const T* p) { load(p); }
  void clear() { __builtin_memset(all, 0, sizeof all); }
};

template <class T, int N> T element(const Vector<T, N>& v, int i) { return v.all[i]; }
template <int N> float real_element(const Vector<int8, N>& v, int i) { return v.all[i]; }

template <class T, int N> void put(T* p, const float (&x)[N], bool wanted) {
  if (!wanted) return;
  require_aligned<N * sizeof(T)>(p);
  for (int i = 0; i < N; ++i) p[i] = sizeof(T) == 1 ? level(x[i]) : x[i];
}

template <class Sum> Sum operand(Piece piece, int i, int padding) {
  if (!piece.inside) return padding;
  require_aligned<16>(piece.address);
  return Sum(0.5) ? Sum(((const float16*)piece.address)[i]) : Sum(((const int8*)piece.address)[i]);
}

template <class S> typename S::Sum product(Piece left, Piece right) {
  typedef typename S::Sum Sum;
  Sum sum = 0;
  for (int i = 0; i < (Sum(0.5) ? 8 : 16); ++i) sum += operand<Sum>(left, i, S::PADDING) * operand<Sum>(right, i, 0);
  return sum;
}

template <class S> typename S::Sum product(const S& step, int batch, int m, int n, bool side) {
  typename S::Sum sum = 0;
  int main_chunks = step.chunks();
  if constexpr (requires { S::MAIN_CHUNKS; }) main_chunks = S::MAIN_CHUNKS;
  for (int chunk = side ? main_chunks : 0; chunk < (side ? step.chunks() : main_chunks); ++chunk)
    if constexpr (requires { S::TAPS; }) {
      for (int tap = 0; tap < S::TAPS; ++tap)
        for (int lane = 0; lane < S::RIGHT_WIDTH / 16; ++lane) {
          int shift = S::shift(tap) + (S::LEFT_WIDTH == 16) * lane * S::gap(tap) / 16;
          if (S::M + shift > S::LEFT_ROWS || S::gap(tap) <= 0) __builtin_trap();
          Piece left = step.left(batch, m + shift, chunk, S::LEFT_WIDTH == 16 ? 0 : lane);
          sum += product<S>(left, step.right(batch, n, chunk, tap, lane));
        }
    } else {
      for (int lane = 0; lane < 4; ++lane)
        sum += product<S>(step.left(batch, m, chunk, lane), step.right(batch, n, chunk, 0, lane));
    }
  return sum;
}

template <class S> void run(const S& step) {
  int tiles = step.tiles();
  if constexpr (requires { S::SPLIT; }) tiles /= S::SPLIT;
  for (int batch = 0; batch < tiles / step.row_tiles() / S::COLUMN_TILES; ++batch)
    for (int m = 0; m < step.row_tiles() * S::M; ++m)
      for (int run = 0; run < S::COLUMN_TILES * S::N / S::V; ++run) {
        typename S::Sum sums[2 * S::V];
        typename S::Columns columns;
        typename S::Fetched fetched;
        for (int e = 0; e < 2 * S::V; ++e) sums[e] = product(step, batch, m, run * S::V + e % S::V, e >= S::V);
        step.columns(batch, run, columns);
        step.fetch(batch, m, run, fetched);
        step.finish(batch, m, run, sums, columns, fetched);
      }
}
