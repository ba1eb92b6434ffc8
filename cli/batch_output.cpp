#include "cli/batch_output.h"

#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/ids.h"
#include "common/json.h"
#include "common/log.h"
#include "coordinator/batches/batch_lines.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

std::unique_ptr<FileDescriptor> open_locked(const fs::path& path, int flags) {
  auto file = std::make_unique<FileDescriptor>(path, O_WRONLY | O_CREAT | O_APPEND | flags);
  if (!file->try_lock())
    refuse("another `sfi batch` is writing {}: wait for it, or choose another -o", path.string());
  return file;
}

// A crash of the machine can leave zeros where a write was under way.
bool is_cut_off(std::string_view line) {
  line = line.substr(0, line.find('\0'));
  return line.starts_with(kResultStart) || kResultStart.starts_with(line);
}

}  // namespace

BatchOutput::BatchOutput(const fs::path& path) : path_(path), file_(open_locked(path, 0)) {
  std::error_code unknown;
  is_regular_ = fs::is_regular_file(path, unknown);
  if (!is_regular_) return;
  std::string_view rest = as_text(before_.emplace(path).bytes());
  for (int64_t number = 1; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    const Json parsed = Json::parse(line, nullptr, false);
    if (parsed.is_discarded() && rest.empty() && is_cut_off(line)) break;
    if (!parsed.contains("/response/status_code"_json_pointer) || !parsed.contains("custom_id") ||
        !parsed["custom_id"].is_string()) {
      refuse("line {} of {} is not a batch's result: choose another -o, or remove the file", number,
             path.string());
    }
    const auto digest = parsed.find("request_digest");
    lines_.push_back(
        {line, parsed["custom_id"],
         digest != parsed.end() && digest->is_string() ? digest->get<std::string>() : "",
         parsed["response"]["status_code"] == 200});
  }
}

std::unordered_set<std::string> BatchOutput::keep_current(const Digests& requested) {
  std::unordered_set<std::string> finished;
  std::vector<std::string_view> kept, stale;
  size_t kept_bytes = 0;
  int64_t num_unchecked = 0;
  for (const Line& line : lines_) {
    if (const auto asked = requested.find(line.custom_id); asked != requested.end()) {
      if (!line.is_answer) continue;
      if (!line.digest.empty() && line.digest != asked->second) {
        stale.push_back(line.text);
        continue;
      }
      num_unchecked += int{line.digest.empty()};
      finished.insert(line.custom_id);
    }
    kept.push_back(line.text);
    kept_bytes += line.text.size() + 1;
  }
  if (num_unchecked > 0)
    log_info(
        "{} answer(s) have no request_digest, and are taken to be current: delete their lines to "
        "redo them",
        num_unchecked);
  if (!stale.empty()) {
    const fs::path aside = path_.string() + ".replaced";
    const FileDescriptor file(aside, O_WRONLY | O_CREAT | O_APPEND, 0600);
    for (const std::string_view line : stale) file.write_all(std::string(line) + "\n");
    file.sync();
    log_info("{} answer(s) were to another request or model, and have moved to {}", stale.size(),
             aside.string());
  }
  if (before_ && (kept_bytes != before_->bytes().size() ||
                  (!kept.empty() && before_->bytes().back() != std::byte{'\n'})))
    rewrite(kept);
  lines_.clear();
  before_.reset();
  return finished;
}

void BatchOutput::rewrite(const std::vector<std::string_view>& lines) try {
  const fs::path target = fs::canonical(path_);
  const fs::path draft = target.string() + ".draft";
  std::unique_ptr<FileDescriptor> rewritten = open_locked(draft, O_TRUNC);
  fs::permissions(draft, fs::status(target).permissions());
  for (const std::string_view line : lines) rewritten->write_all(std::string(line) + "\n");
  rewritten->sync();
  fs::rename(draft, target);
  file_ = std::move(rewritten);
} catch (const fs::filesystem_error& error) {
  refuse("cannot write {}: {}", error.path1().string(), error.code().message());
}

std::string BatchOutput::line_for(const std::string& custom_id, const std::string& digest,
                                  const HttpResponse& response) {
  return batch_result(custom_id, response, fmt::format(R"(,"request_digest":"{}")", digest));
}

void BatchOutput::append(const std::string& lines) {
  if (lines.empty()) return;
  file_->write_all(lines);
  if (is_regular_) file_->sync();
}

}  // namespace sfi
