// Plain forms of bytes.cuh.
template <int CHOICE> uint32 pick_bytes(uint32 low, uint32 high) {
  uint32 picked = 0;
  for (int i = 0; i < 4; ++i) picked |= ((uint64(high) << 32 | low) >> 8 * (CHOICE >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}

inline int dot_bytes(uint32 a, uint32 b, int sum) {
  for (int i = 0; i < 32; i += 8) sum += int8(a >> i) * int8(b >> i);
  return sum;
}

template <class T, int N> uint32 word(const Vector<T, N>& v, int i) {
  uint32 found;
  __builtin_memcpy(&found, (const char*)v.all + 4 * i, 4);
  return found;
}

template <class T, int N> void load_or_fill(Vector<T, N>& v, Piece from, uint32 padding) {
  for (int i = 0; i < sizeof v.all; i += 4) __builtin_memcpy((char*)v.all + i, &padding, 4);
  if (from.inside) v.load((const T*)from.address);
}

extern char memory[];

template <class T, int N> void put_shared(uint32 to, const float (&x)[N]) {
  if (to + N * sizeof(T) > shared_bytes) __builtin_trap();
  put((T*)(memory + to), x, true);
}
