#include "cli/arguments.h"

int main(int argc, char** argv) { return kiln::cli::run_driver({argv + 1, argv + argc}); }
