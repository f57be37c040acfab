#include "cli/arguments.h"

int main(int argc, char** argv) { return graphkiln::cli::run_driver({argv + 1, argv + argc}); }
