// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int cuDriverGetVersion(int* version) {
  *version = 12040;
  return 0;
}
