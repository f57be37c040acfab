/* Graphkiln for C99 and later. graphkiln.hpp explains the terms. */
#ifndef GRAPHKILN_GRAPHKILN_H
#define GRAPHKILN_GRAPHKILN_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size) */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
  GRAPHKILN_OK = 0,
  GRAPHKILN_INPUT_ERROR = 2,  /* The usage, the model or an input is wrong. */
  GRAPHKILN_SYSTEM_ERROR = 3, /* The device or the system failed. */
  GRAPHKILN_CANCELLED = 4,
} graphkiln_status;

/* What went wrong in the last call of this thread that failed. It holds until the next such call.
 */
const char* graphkiln_last_error(void);
const char* graphkiln_version(void);

/* Levels are 0 for errors, 1 for warnings, 2 for information and 3 for debugging. */
typedef void (*graphkiln_log_callback)(int level, const char* message, void* context);
graphkiln_status graphkiln_set_log_callback(graphkiln_log_callback callback, void* context);

/* ---- Tensors. A type is any of ONNX's numbers for the types of elements. ---- */

enum {
  GRAPHKILN_FLOAT32 = 1,
  GRAPHKILN_UINT8 = 2,
  GRAPHKILN_INT8 = 3,
  GRAPHKILN_INT32 = 6,
  GRAPHKILN_INT64 = 7,
  GRAPHKILN_BOOL = 9,
  GRAPHKILN_FLOAT16 = 10,
  GRAPHKILN_FLOAT64 = 11,
  GRAPHKILN_BFLOAT16 = 16,
};
enum { GRAPHKILN_HOST = -1 };

typedef struct graphkiln_tensor graphkiln_tensor;

/* A view of the caller's dense row-major memory, on the host or on the GPU with this number. */
graphkiln_status graphkiln_tensor_view(int dtype, const int64_t* shape, size_t rank,
                                       const void* data, int device, graphkiln_tensor** tensor);
void graphkiln_tensor_destroy(graphkiln_tensor* tensor);

int graphkiln_tensor_dtype(const graphkiln_tensor* tensor);
size_t graphkiln_tensor_rank(const graphkiln_tensor* tensor);
const int64_t* graphkiln_tensor_shape(const graphkiln_tensor* tensor);
int graphkiln_tensor_device(const graphkiln_tensor* tensor);
void* graphkiln_tensor_data(const graphkiln_tensor* tensor);

/* ---- Options. Wherever they are taken, NULL stands for the defaults. ---- */

typedef struct graphkiln_options graphkiln_options;

graphkiln_status graphkiln_options_create(graphkiln_options** options);
void graphkiln_options_destroy(graphkiln_options* options);

/* Sets any option of graphkiln::Options from text, such as "disable_passes" to "fuse_attention" or
 * "seed" to "7". A list grows with each call. A bad value is refused, and changes nothing. */
graphkiln_status graphkiln_options_set(graphkiln_options* options, const char* name,
                                       const char* value);

/* The same for some options, with their types. */
graphkiln_status graphkiln_options_set_target(graphkiln_options* options, const char* target);
graphkiln_status graphkiln_options_set_precision(graphkiln_options* options, const char* precision);
graphkiln_status graphkiln_options_set_device(graphkiln_options* options, int device);
graphkiln_status graphkiln_options_set_threads(graphkiln_options* options, int threads);
graphkiln_status graphkiln_options_set_memory_limit(graphkiln_options* options, int64_t bytes);
/* Compiling gives up after this long, with GRAPHKILN_CANCELLED. */
graphkiln_status graphkiln_options_set_timeout(graphkiln_options* options, double seconds);
graphkiln_status graphkiln_options_set_check_overflow(graphkiln_options* options, int checks);
graphkiln_status graphkiln_options_fix_dim(graphkiln_options* options, const char* label,
                                           int64_t size);
graphkiln_status graphkiln_options_add_external_data_folder(graphkiln_options* options,
                                                            const char* folder);

/* ---- Programs ---- */

typedef struct graphkiln_program graphkiln_program;

graphkiln_status graphkiln_compile(const char* path, const graphkiln_options* options,
                                   graphkiln_program** program);
graphkiln_status graphkiln_compile_bytes(const void* model, size_t size,
                                         const graphkiln_options* options,
                                         graphkiln_program** program);
graphkiln_status graphkiln_load(const char* path, const graphkiln_options* options,
                                graphkiln_program** program);
graphkiln_status graphkiln_save(const graphkiln_program* program, const char* path);
void graphkiln_program_destroy(graphkiln_program* program);

/* `inputs` and `outputs` have an entry for each of the program's, in its order. An entry of
 * `outputs` is a buffer to fill, or NULL, which success replaces with a tensor that the caller must
 * destroy. `inputs` may go on with an entry for each overridable input, NULL for its default. */
graphkiln_status graphkiln_run(const graphkiln_program* program, graphkiln_tensor* const* inputs,
                               size_t input_count, graphkiln_tensor** outputs, size_t output_count,
                               void* stream);
/* The same, but it gives up once `is_cancelled` returns other than zero, as for a deadline. */
graphkiln_status graphkiln_run_until(const graphkiln_program* program,
                                     graphkiln_tensor* const* inputs, size_t input_count,
                                     graphkiln_tensor** outputs, size_t output_count, void* stream,
                                     int (*is_cancelled)(void* context), void* context);

graphkiln_status graphkiln_warm_up(const graphkiln_program* program, const char* const* labels,
                                   const int64_t* sizes, size_t count);
graphkiln_status graphkiln_trim(const graphkiln_program* program);

/* ---- Generation. The requests of any number of threads join one running batch. ---- */

typedef struct graphkiln_generator graphkiln_generator;
typedef struct graphkiln_generation graphkiln_generation;

enum {
  GRAPHKILN_GOES_ON = 0,
  GRAPHKILN_ENDS_BY_STOP_TOKEN = 1,
  GRAPHKILN_ENDS_BY_LENGTH = 2,
  GRAPHKILN_ENDS_BY_CAPACITY = 3,
};

typedef struct {
  int64_t id; /* -1 once there are no more. */
  int64_t row;
  int ending;
  float logprob;     /* NaN without the setting "logprobs". */
  double start, end; /* The seconds of its segment, with Whisper's timestamps. Otherwise NaN. */
} graphkiln_token;

/* `path` is an exported folder, or its decoder's file. */
graphkiln_status graphkiln_generator_create(const char* path, const graphkiln_options* options,
                                            graphkiln_generator** generator);
/* Its generations may outlive it. */
void graphkiln_generator_destroy(graphkiln_generator* generator);

/* Continues one prompt. An encoder that takes inputs, which must be on the host, needs none.
 * `settings` has names and values in turn and ends with NULL, as {"top_p", "0.9", "seed", "7",
 * NULL} does. It may be NULL itself. */
graphkiln_status graphkiln_generate(const graphkiln_generator* generator, const int64_t* prompt,
                                    size_t length, const char* const* settings,
                                    const char* const* input_names, graphkiln_tensor* const* inputs,
                                    size_t input_count, graphkiln_generation** generation);
/* Waits for the next token. */
graphkiln_status graphkiln_generation_next(graphkiln_generation* generation,
                                           graphkiln_token* token);
/* Any thread may cancel it. Destroying it does that too. */
void graphkiln_generation_cancel(const graphkiln_generation* generation);
void graphkiln_generation_destroy(graphkiln_generation* generation);

/* ---- What is known of inputs and outputs. It lives as long as its program. ---- */

typedef struct graphkiln_info graphkiln_info;

size_t graphkiln_input_count(const graphkiln_program* program);
size_t graphkiln_output_count(const graphkiln_program* program);
/* NULL beyond the last. */
const graphkiln_info* graphkiln_input(const graphkiln_program* program, size_t index);
const graphkiln_info* graphkiln_output(const graphkiln_program* program, size_t index);
/* The inputs that have a default in the model. */
size_t graphkiln_overridable_input_count(const graphkiln_program* program);
const graphkiln_info* graphkiln_overridable_input(const graphkiln_program* program, size_t index);

const char* graphkiln_info_name(const graphkiln_info* info);
/* 0 if it is not known. */
int graphkiln_info_dtype(const graphkiln_info* info);
/* -1 if it is not known. */
int graphkiln_info_rank(const graphkiln_info* info);
/* -1 for an open size, which may have a label. */
int64_t graphkiln_info_size(const graphkiln_info* info, size_t axis);
const char* graphkiln_info_label(const graphkiln_info* info, size_t axis);

/* ---- The model's properties, which are ONNX's metadata_props. They live as long too. ---- */

size_t graphkiln_property_count(const graphkiln_program* program);
/* In alphabetical order. NULL beyond the last. */
const char* graphkiln_property_name(const graphkiln_program* program, size_t index);
/* NULL if the model has none of this name. */
const char* graphkiln_property(const graphkiln_program* program, const char* name);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size) */

#endif
