#pragma once

#include <filesystem>

namespace sfi {

// Bytes a second that a temporary file in `folder` is read at, past the page cache: the best of a
// few sizes and depths of sequential reads. Throws InputError if it cannot be written.
double measure_disk_speed(const std::filesystem::path& folder);

}  // namespace sfi
