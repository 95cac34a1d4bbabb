-- A job store of schema version 1, which every later release has to read. Never edit it.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        state TEXT NOT NULL,
        source TEXT NOT NULL,
        from_hub INTEGER NOT NULL,
        is_model INTEGER NOT NULL,
        output TEXT NOT NULL,
        options TEXT NOT NULL,
        created_at REAL NOT NULL,
        idempotency_key TEXT UNIQUE,
        request_digest TEXT NOT NULL,
        started_at REAL,
        ended_at REAL,
        attempts INTEGER NOT NULL,
        cancelling INTEGER NOT NULL,
        detail TEXT NOT NULL,
        bytes_done INTEGER NOT NULL,
        bytes_total INTEGER,
        output_bytes INTEGER NOT NULL,
        earlier_output TEXT,
        files TEXT NOT NULL,
        report TEXT NOT NULL
    );
INSERT INTO "jobs" VALUES(1,'a1','succeeded','uploads/a/w.safetensors',0,0,'outputs/a1/w.safetensors','{"scheme": "int4"}',1700000000.0,NULL,'',1700000001.0,1700000004.0,1,0,'null',512,512,464,NULL,'{"w.safetensors": 464}','{"format": "native"}');
INSERT INTO "jobs" VALUES(2,'b2','queued','owner/model',1,1,'outputs/b2','{"scheme": "nvfp4", "keep": ["a.*"]}',1700000002.0,'retry-1','0000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,0,0,'null',0,NULL,0,NULL,'{}','null');
CREATE INDEX jobs_by_state ON jobs (state, ended_at, output_bytes);
CREATE INDEX jobs_by_output ON jobs (output);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',2);
COMMIT;
