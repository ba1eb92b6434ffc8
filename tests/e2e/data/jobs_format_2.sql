PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, url TEXT NOT NULL,
    model TEXT NOT NULL, status TEXT NOT NULL, created_at INTEGER NOT NULL, ended_at INTEGER,
    prompt_tokens INTEGER NOT NULL, prefilled_tokens INTEGER NOT NULL DEFAULT 0,
    generated_tokens INTEGER NOT NULL DEFAULT 0, error TEXT,
    idempotency_key TEXT UNIQUE, digest TEXT,
    suspect INTEGER NOT NULL DEFAULT 0, crashes INTEGER NOT NULL DEFAULT 0,
    furthest INTEGER NOT NULL DEFAULT 0, tenant BLOB NOT NULL
    DEFAULT x'0000000000000000000000000000000000000000000000000000000000000000');
INSERT INTO "jobs" VALUES(1,'job-bca52367f6bd8dd779f6530a','/v1/completions','927626a2c570c5423983ec3e6cd883a0c75ec1eabd4bbe7def1ed982c306862b','completed',1798710044,1798710044,200,200,55,NULL,NULL,'',0,0,0,X'0000000000000000000000000000000000000000000000000000000000000000');
INSERT INTO "jobs" VALUES(3,'job-2419844992c2f30efd16b41b','/v1/chat/completions','927626a2c570c5423983ec3e6cd883a0c75ec1eabd4bbe7def1ed982c306862b','queued',1798710044,NULL,200,0,0,NULL,NULL,'',0,0,0,X'0000000000000000000000000000000000000000000000000000000000000000');
CREATE TABLE keys (digest BLOB PRIMARY KEY, tenant BLOB NOT NULL UNIQUE) WITHOUT ROWID;
CREATE TABLE outputs (
    id TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
    run TEXT NOT NULL, result TEXT NOT NULL, events TEXT NOT NULL);
INSERT INTO "outputs" VALUES('job-bca52367f6bd8dd779f6530a','f1c1306a1a66503161832398','{"created":1798710044,"id":"cmpl-6cd5ddb6e4915964f90769d9","model":"probe","object":"text_completion","sfi":{"accepted":0,"approximated_tokens":0,"decode_seconds":0.003318582,"drafted":0,"fast_steps":0,"gather_bytes":0,"mode":"exact","prefill_seconds":0.005419624,"ring_bytes":0,"slow_steps":55},"usage":{"completion_tokens":55,"prompt_tokens":200,"prompt_tokens_details":{"cached_tokens":0},"total_tokens":255},"choices":[{"finish_reason":"stop","index":0,"text":"BEIHGORFDKPCQAJL.1VU652XZ0T387W94YS!{<$[}#_-^/+@]%=&*>","logprobs":null}]}','{"index":0,"text":"B"}
{"index":0,"text":"E"}
{"index":0,"text":"I"}
{"index":0,"text":"H"}
{"index":0,"text":"G"}
{"index":0,"text":"O"}
{"index":0,"text":"R"}
{"index":0,"text":"F"}
{"index":0,"text":"D"}
{"index":0,"text":"K"}
{"index":0,"text":"P"}
{"index":0,"text":"C"}
{"index":0,"text":"Q"}
{"index":0,"text":"A"}
{"index":0,"text":"J"}
{"index":0,"text":"L"}
{"index":0,"text":"."}
{"index":0,"text":"1"}
{"index":0,"text":"V"}
{"index":0,"text":"U"}
{"index":0,"text":"6"}
{"index":0,"text":"5"}
{"index":0,"text":"2"}
{"index":0,"text":"X"}
{"index":0,"text":"Z"}
{"index":0,"text":"0"}
{"index":0,"text":"T"}
{"index":0,"text":"3"}
{"index":0,"text":"8"}
{"index":0,"text":"7"}
{"index":0,"text":"W"}
{"index":0,"text":"9"}
{"index":0,"text":"4"}
{"index":0,"text":"Y"}
{"index":0,"text":"S"}
{"index":0,"text":"!"}
{"index":0,"text":"{"}
{"index":0,"text":"<"}
{"index":0,"text":"$"}
{"index":0,"text":"["}
{"index":0,"text":"}"}
{"index":0,"text":"#"}
{"index":0,"text":"_"}
{"index":0,"text":"-"}
{"index":0,"text":"^"}
{"index":0,"text":"/"}
{"index":0,"text":"+"}
{"index":0,"text":"@"}
{"index":0,"text":"]"}
{"index":0,"text":"%"}
{"index":0,"text":"="}
{"index":0,"text":"&"}
{"index":0,"text":"*"}
{"index":0,"text":">"}
');
CREATE TABLE pages (
    name BLOB NOT NULL, job INTEGER NOT NULL REFERENCES jobs (number) ON DELETE CASCADE,
    PRIMARY KEY (name, job)) WITHOUT ROWID;
CREATE TABLE requests (
    id TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
    settings TEXT NOT NULL, tokens BLOB NOT NULL);
INSERT INTO "requests" VALUES('job-2419844992c2f30efd16b41b','{"body":{"cache_salt":"","echo":false,"frequency_penalty":0,"ignore_eos":false,"max_tokens":100,"min_p":0,"n":1,"presence_penalty":0,"repetition_penalty":1,"seed":13812979070560474295,"sfi":{"alpha":1,"budget":2048,"exclusivity":0,"exclusivity_temperature":2,"follow":0.3,"follow_decay":0.9,"max_gap":64,"memory":0.7,"min_gap":16,"mode":"exact","nms":0,"nms_radius":16,"prior_max":0,"prompt_rows":2,"recency":0.1,"recent":256,"sink":4,"trace":false},"stop":[],"temperature":0,"top_k":0,"top_p":1},"model":"probe","prompt_lengths":[200],"reasoning":"none","single_call":false,"tool_format":"none","tool_names":[],"unechoed_tokens":0,"url":"/v1/chat/completions"}',X'610000002000000020000000200000006C0000007300000073000000610000006800000020000000690000007000000063000000730000006100000070000000730000006E000000690000002000000065000000200000006E0000007400000066000000610000006F00000065000000740000007700000020000000770000002000000075000000750000006E000000690000006600000020000000640000007B0000003C000000240000005B0000007D000000230000005F0000002D0000005E0000002F0000002B000000400000005D000000250000003D000000260000002A0000003E0000003B00000020000000730000006C000000660000007700000020000000680000006800000061000000630000006800000069000000650000006E00000077000000720000006F0000006400000074000000700000002000000069000000310000005600000055000000360000003500000032000000580000005A00000030000000540000003300000038000000370000005700000039000000340000005900000053000000210000007B00000020000000700000006D000000200000006D00000074000000610000006900000020000000610000006100000020000000610000006D0000006900000020000000770000006C000000770000007400000066000000750000006D00000020000000740000004D0000004E00000042000000450000004900000048000000470000004F0000005200000046000000440000004B000000500000004300000051000000410000004A0000004C0000002E0000003100000020000000740000007300000064000000740000006C0000006D00000077000000720000006E000000200000006C0000002000000063000000770000006900000079000000700000006F0000006F0000007500000061000000200000006600000065000000660000002000000020000000200000006600000072000000660000006F000000770000006C00000074000000790000007500000061000000790000006C0000006D0000006600000063000000200000002000000061000000730000007900000020000000740000006D0000004D0000004E000000');
CREATE TABLE unused_pages (name BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE INDEX by_status ON jobs (status, number);
CREATE INDEX by_end ON jobs (ended_at, suspect DESC, number);
CREATE INDEX by_tenant ON jobs (tenant, number);
CREATE INDEX pages_by_job ON pages (job);
CREATE TRIGGER page_is_unused AFTER DELETE ON pages
    WHEN NOT EXISTS (SELECT 1 FROM pages WHERE name = old.name)
    BEGIN INSERT OR IGNORE INTO unused_pages VALUES (old.name); END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',3);
COMMIT;
