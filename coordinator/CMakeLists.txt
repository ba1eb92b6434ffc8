include(${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)
file(GLOB STATUS_PAGE CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     status_page/*.css status_page/*.html status_page/*.js status_page/*.svg)
sfi_embed(EMBEDDED_SOURCE api/openapi.json ${STATUS_PAGE})

sfi_library(coordinator
  SOURCES
    engine/chunk_sizes.cpp engine/draft_policy.cpp
    engine/engine.cpp engine/fair_shares.cpp engine/metrics.cpp engine/page_directory.cpp
    engine/page_ledger.cpp engine/pool_size.cpp engine/recovery.cpp engine/round.cpp
    engine/run_rank.cpp engine/scheduler.cpp engine/step_builder.cpp engine/step_cost.cpp
    engine/submissions.cpp engine/trace_file.cpp
    http/api_error.cpp http/http.cpp http/http_connection.cpp http/http_server.cpp http/tcp_peer.cpp
    api/access.cpp api/answer.cpp api/api.cpp api/chat_prompt.cpp api/choice.cpp api/http_answer.cpp
    api/model_routes.cpp api/output_parser.cpp api/reply_format.cpp api/request.cpp
    api/served_model.cpp api/status_page_routes.cpp api/status_routes.cpp api/step_details.cpp api/text_routes.cpp
    api/text_stream.cpp ${EMBEDDED_SOURCE}
    jobs/job.cpp jobs/job_follower.cpp jobs/job_routes.cpp jobs/job_run.cpp jobs/job_store.cpp
    jobs/jobs.cpp jobs/sqlite.cpp jobs/state_folder.cpp jobs/stored_request.cpp
  PUBLIC sfi_worker
  PRIVATE Boost::headers OpenSSL::Crypto PkgConfig::PROMETHEUS PkgConfig::XXHASH SQLite::SQLite3)
