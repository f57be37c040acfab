#include "generate/transcription.h"

#include <utility>

#include "support/algorithm.h"
#include "support/error.h"
#include "support/text.h"

namespace kiln::generate {
namespace {

/// A timestamp counts the encoder's positions, and its convolutions halve the frames.
constexpr int64_t kFramesPerPosition = 2;
constexpr double kFramesPerSecond = 100;

}  // namespace

bool Transcription::is_long(const Whisper& whisper, const NamedTensors& inputs) {
  const auto features = inputs.find(kFeatures);
  return whisper.no_timestamps_token && whisper.encoder_positions && features != inputs.end() &&
         features->second.rank() == 3 &&
         features->second.shape()[2] > *whisper.encoder_positions * kFramesPerPosition;
}

Transcription::Transcription(const Whisper& whisper, NamedTensors inputs)
    : first_timestamp_(whisper.first_timestamp()) {
  if (!whisper.no_timestamps_token)
    reject("timestamps need the no_timestamps_token_id of Whisper's generation_config.json");
  const auto features = inputs.extract(kFeatures), mask = inputs.extract("attention_mask");
  if (!features || features.mapped().rank() != 3 || features.mapped().count() == 0 ||
      !inputs.empty())
    reject(
        "timestamps need the input '{}', as [batch, bins, frames], and at most an attention_mask "
        "beside it",
        kFeatures);
  features_ = features.mapped().cloned();
  const int64_t batch = features_.shape()[0], frames = features_.shape()[2];
  window_frames_ =
      whisper.encoder_positions ? *whisper.encoder_positions * kFramesPerPosition : frames;
  rows_.assign(batch, {frames});
  for (int64_t row = 0; row < batch; ++row) open_rows_.push_back(row);
  if (!mask) return;
  if (mask.mapped().shape() != Extents{batch, frames})
    reject("the attention_mask must have the shape {}, found {}", bracketed(Extents{batch, frames}),
           bracketed(mask.mapped().shape()));
  const Extents is_heard = mask.mapped().values<int64_t>();
  for (int64_t row = 0; row < batch && frames > window_frames_; ++row)
    rows_[row].frames -= std::ranges::count(std::span(is_heard).subspan(row * frames, frames), 0);
}

NamedTensors Transcription::window() const {
  const int64_t bins = features_.shape()[1], size = size_of(features_.dtype());
  const Tensor window(features_.dtype(), {std::ssize(open_rows_), bins, window_frames_});
  char* line = window.writable_bytes();
  std::fill_n(line, window.bytes().size(), 0);
  for (const int64_t number : open_rows_) {
    const Row& row = rows_[number];
    const int64_t frames = std::clamp<int64_t>(row.frames - row.start, 0, window_frames_);
    for (int64_t bin = 0; bin < bins; ++bin, line += window_frames_ * size) {
      const int64_t first = (number * bins + bin) * features_.shape()[2] + row.start;
      features_.bytes().copy(line, frames * size, first * size);
    }
  }
  return {{kFeatures, window}};
}

std::optional<std::vector<Token>> Transcription::add(const std::vector<Token>& tokens) {
  for (Token token : tokens) {
    token.row = open_rows_[token.row];
    token.is_timestamp = token.id >= first_timestamp_;
    rows_[token.row].tokens.push_back(std::move(token));
  }
  const auto has_ended = [&](int64_t row) {
    return !rows_[row].tokens.empty() && rows_[row].tokens.back().ending != Ending::None;
  };
  if (!std::ranges::all_of(open_rows_, has_ended)) return std::nullopt;
  std::vector<Token> segments;
  for (const int64_t row : open_rows_)
    segments = joined(std::move(segments), cut_segments(rows_[row]));
  std::erase_if(open_rows_, [&](int64_t row) { return rows_[row].start >= rows_[row].frames; });
  return segments;
}

std::vector<Token> Transcription::cut_segments(Row& row) const {
  std::vector<Token> tokens = std::exchange(row.tokens, {});
  const Token last = tokens.back();
  if (last.ending == Ending::StopToken) tokens.pop_back();
  const auto count = std::ssize(tokens);
  const auto is_timestamp = [&](int64_t i) {
    return i >= 0 && i < count && tokens[i].is_timestamp;
  };
  const auto frame_of = [&](int64_t i) {
    return (tokens[i].id - first_timestamp_) * kFramesPerPosition;
  };
  const auto mark = [&](int64_t first, int64_t end, int64_t first_frame, int64_t last_frame) {
    for (Token& token : std::span(tokens).subspan(first, end - first)) {
      token.segment = {static_cast<double>(row.start + first_frame) / kFramesPerSecond,
                       static_cast<double>(row.start + last_frame) / kFramesPerSecond};
    }
  };

  // Two timestamps in a row end one segment and start another.
  int64_t done = 0, heard = std::clamp<int64_t>(row.frames - row.start, 0, window_frames_);
  for (int64_t i = 1; i < count; ++i) {
    if (!is_timestamp(i - 1) || !is_timestamp(i)) continue;
    mark(done, i, frame_of(done), frame_of(i - 1));
    done = i;
  }
  if (done == 0) {
    int64_t latest = count - 1;
    while (latest >= 0 && !is_timestamp(latest)) --latest;
    const bool has_end = latest >= 0 && frame_of(latest) > 0;
    mark(0, count, 0, has_end ? frame_of(latest) : heard - heard % kFramesPerPosition);
  } else if (is_timestamp(count - 1) && !is_timestamp(count - 2)) {
    // A lone timestamp at the end says that no speech follows in this window.
    mark(done, count, frame_of(done), frame_of(count - 1));
  } else {
    tokens[done].segment = tokens[done - 1].segment;
    if (frame_of(done - 1) > 0) heard = frame_of(done - 1);
    tokens.resize(done + 1);
  }
  row.start += heard;

  for (Token& token : tokens) token.ending = Ending::None;
  if (row.start < row.frames) return tokens;
  if (last.ending == Ending::StopToken) tokens.push_back(last);
  tokens.back().ending = last.ending;
  return tokens;
}

}  // namespace kiln::generate
