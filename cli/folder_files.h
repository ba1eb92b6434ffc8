#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace sfi {

// The regular files under `folder` in sorted order. It leaves out hidden ones, links, what Git's
// rules ignore, and what `excluded` matches as lines of a .gitignore in that folder.
std::vector<std::filesystem::path> list_files(const std::filesystem::path& folder,
                                              const std::vector<std::string>& excluded = {});

}  // namespace sfi
