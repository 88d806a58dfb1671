CREATE FUNCTION workflow_events_guard() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path FROM CURRENT
    AS $$
        BEGIN
            IF TG_OP = 'UPDATE' THEN
                IF NEW.message IS NULL AND NEW.masked IS NULL AND NEW.content IS NULL AND NEW.id IS NOT DISTINCT FROM OLD.id AND NEW.at IS NOT DISTINCT FROM OLD.at AND NEW.actor IS NOT DISTINCT FROM OLD.actor AND NEW.action IS NOT DISTINCT FROM OLD.action AND NEW.task_id IS NOT DISTINCT FROM OLD.task_id AND NEW.operation_id IS NOT DISTINCT FROM OLD.operation_id AND NEW.attempt IS NOT DISTINCT FROM OLD.attempt AND NEW.status IS NOT DISTINCT FROM OLD.status AND EXISTS (SELECT 1 FROM workflow_events e WHERE e.task_id = OLD.task_id AND e.action = 'erase') THEN RETURN NEW; END IF;
            END IF;
            RAISE EXCEPTION 'The log is append-only. To remove the content of a task, run: workflow erase';
        END $$;
CREATE FUNCTION workflow_steps_guard() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path FROM CURRENT
    AS $$
        BEGIN
            IF TG_OP = 'UPDATE' THEN
                IF NEW.message IS NULL AND NEW.masked IS NULL AND NEW.content IS NULL AND NEW.trace IS NULL AND NEW.task_id IS NOT DISTINCT FROM OLD.task_id AND NEW.seq IS NOT DISTINCT FROM OLD.seq AND NEW.kind IS NOT DISTINCT FROM OLD.kind AND NEW.at IS NOT DISTINCT FROM OLD.at AND NEW.actor IS NOT DISTINCT FROM OLD.actor AND NEW.version IS NOT DISTINCT FROM OLD.version AND NEW.facts IS NOT DISTINCT FROM OLD.facts AND NEW.turn IS NOT DISTINCT FROM OLD.turn AND NEW.attempt IS NOT DISTINCT FROM OLD.attempt AND NEW.input_tokens IS NOT DISTINCT FROM OLD.input_tokens AND NEW.output_tokens IS NOT DISTINCT FROM OLD.output_tokens AND NEW.call_id IS NOT DISTINCT FROM OLD.call_id AND NEW.operation_id IS NOT DISTINCT FROM OLD.operation_id AND NEW.response_id IS NOT DISTINCT FROM OLD.response_id AND NEW.request_id IS NOT DISTINCT FROM OLD.request_id AND NEW.item_id IS NOT DISTINCT FROM OLD.item_id AND NEW.name IS NOT DISTINCT FROM OLD.name AND NEW.status IS NOT DISTINCT FROM OLD.status AND NEW.code IS NOT DISTINCT FROM OLD.code AND NEW.sdk_version IS NOT DISTINCT FROM OLD.sdk_version AND EXISTS (SELECT 1 FROM workflow_events e WHERE e.task_id = OLD.task_id AND e.action = 'erase') THEN RETURN NEW; END IF;
            END IF;
            RAISE EXCEPTION 'The log is append-only. To remove the content of a task, run: workflow erase';
        END $$;
CREATE TABLE workflow_alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE workflow_steps (
    task_id text NOT NULL,
    seq integer NOT NULL,
    kind text NOT NULL,
    at double precision NOT NULL,
    actor text NOT NULL,
    version smallint NOT NULL,
    turn integer,
    attempt integer,
    call_id text,
    operation_id text,
    response_id text,
    request_id text,
    item_id text,
    name text,
    status text,
    code text,
    sdk_version text,
    input_tokens integer,
    output_tokens integer,
    facts text,
    message text,
    masked text,
    content text,
    trace text
);
CREATE VIEW workflow_audit_attempts AS
 SELECT c.task_id,
    c.call_id,
    p.operation_id,
    s.attempt,
    s.actor AS worker,
    f.status AS outcome,
    ((to_timestamp(s.at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS started_at,
    ((to_timestamp(f.at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS finished_at,
    c.name AS tool,
    p.status AS effect,
    f.code AS error_code,
        CASE
            WHEN (f.actor = s.actor) THEN (f.at - s.at)
            ELSE NULL::double precision
        END AS seconds
   FROM (((workflow_steps c
     JOIN workflow_steps p ON (((p.task_id = c.task_id) AND (p.call_id = c.call_id) AND (p.seq > c.seq) AND (p.kind = 'tool_planned'::text))))
     JOIN workflow_steps s ON (((s.task_id = p.task_id) AND (s.call_id = p.call_id) AND (s.seq > p.seq) AND (s.kind = 'tool_started'::text))))
     LEFT JOIN workflow_steps f ON (((f.task_id = s.task_id) AND (f.call_id = s.call_id) AND (f.seq > s.seq) AND (f.kind = 'tool_finished'::text) AND (f.attempt = s.attempt))))
  WHERE (c.kind = 'function_call'::text);
CREATE VIEW workflow_audit_calls AS
 SELECT c.task_id,
    c.response_id,
    c.item_id,
    c.call_id,
    c.name AS tool,
    COALESCE(c.masked, c.content) AS arguments,
    p.operation_id,
    (o.status <> 'error'::text) AS ok,
    o.code AS error_code,
    COALESCE((o.status = 'replayed'::text), false) AS replayed,
    COALESCE(o.masked, o.content) AS output,
    c.turn,
    ((to_timestamp(c.at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS called_at
   FROM ((workflow_steps c
     LEFT JOIN workflow_steps o ON (((o.task_id = c.task_id) AND (o.call_id = c.call_id) AND (o.seq > c.seq) AND (o.kind = 'function_call_output'::text))))
     LEFT JOIN workflow_steps p ON (((p.task_id = c.task_id) AND (p.call_id = c.call_id) AND (p.seq > c.seq) AND (p.kind = 'tool_planned'::text))))
  WHERE (c.kind = 'function_call'::text);
CREATE TABLE workflow_events (
    id integer NOT NULL,
    at double precision NOT NULL,
    actor text NOT NULL,
    action text NOT NULL,
    task_id text,
    operation_id text,
    attempt integer,
    status text,
    message text,
    masked text,
    content text
);
CREATE VIEW workflow_audit_decisions AS
 SELECT workflow_steps.task_id,
    workflow_steps.operation_id,
    workflow_steps.name AS action,
    workflow_steps.actor,
    workflow_steps.message AS reason,
    ((to_timestamp(workflow_steps.at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS at,
    workflow_steps.call_id,
    NULL::text AS verdict
   FROM workflow_steps
  WHERE (workflow_steps.kind = 'decision'::text)
UNION ALL
 SELECT workflow_events.task_id,
    workflow_events.operation_id,
    workflow_events.action,
    workflow_events.actor,
    workflow_events.message AS reason,
    ((to_timestamp(workflow_events.at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS at,
    NULL::text AS call_id,
    workflow_events.status AS verdict
   FROM workflow_events
  WHERE (workflow_events.action <> 'late_success'::text);
CREATE VIEW workflow_audit_late_results AS
 SELECT e.task_id,
    e.operation_id,
    e.attempt,
    e.actor AS worker,
    (e.status = 'contradiction'::text) AS contradicts,
    COALESCE(e.masked, e.content) AS result,
    ((to_timestamp(e.at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS at
   FROM workflow_events e
  WHERE (e.action = 'late_success'::text);
CREATE VIEW workflow_audit_misreports AS
 SELECT m.task_id,
    m.turn,
    m.call_id,
    o.name AS tool,
    m.status AS finding,
    o.code AS error_code,
    COALESCE(o.masked, o.content) AS envelope,
    COALESCE(m.masked, m.content) AS answer,
    ((to_timestamp(m.at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS at
   FROM (workflow_steps m
     LEFT JOIN workflow_steps o ON (((o.task_id = m.task_id) AND (o.call_id = m.call_id) AND (o.kind = 'function_call_output'::text))))
  WHERE (m.kind = 'misreport'::text);
CREATE TABLE workflow_operations (
    id text NOT NULL,
    version integer NOT NULL,
    tool text NOT NULL,
    effect text NOT NULL,
    status text NOT NULL,
    attempt integer NOT NULL,
    task_id text NOT NULL,
    threads text NOT NULL,
    started_at double precision NOT NULL,
    quiet_at double precision NOT NULL,
    tenant text,
    key text,
    digest text,
    sensitive text,
    call_id text,
    settled_at double precision,
    settled_by text,
    output_seq integer,
    result text,
    masked_result text
);
CREATE VIEW workflow_audit_operations AS
 SELECT o.id AS operation_id,
    o.tenant,
    o.tool,
    o.key,
    o.effect,
    o.status,
    o.attempt AS attempts,
    COALESCE(o.masked_result, o.result, substr(COALESCE(s.masked, s.content), (strpos(COALESCE(s.masked, s.content), '"data":'::text) + 7), ((length(COALESCE(s.masked, s.content)) - (strpos(COALESCE(s.masked, s.content), '"data":'::text) + 7)) - 55))) AS result,
    o.settled_by,
    ((to_timestamp(o.started_at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS started_at,
    ((to_timestamp(o.settled_at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS settled_at,
    o.task_id,
    o.call_id
   FROM (workflow_operations o
     LEFT JOIN workflow_steps s ON (((s.task_id = o.task_id) AND (s.seq = o.output_seq))));
CREATE VIEW workflow_audit_responses AS
 SELECT q.task_id,
    q.turn,
    r.response_id,
    r.request_id,
    COALESCE(r.name, q.name) AS model,
    q.sdk_version,
        CASE
            WHEN ((r.kind IS NULL) OR (r.kind = 'response_started'::text)) THEN 'pending'::text
            ELSE r.status
        END AS status,
    r.input_tokens,
    r.output_tokens,
    q.attempt,
    r.code AS error_code,
    r.message,
    ((to_timestamp(q.at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS requested_at,
        CASE
            WHEN (r.kind <> 'response_started'::text) THEN (r.at - q.at)
            ELSE NULL::double precision
        END AS seconds
   FROM (workflow_steps q
     LEFT JOIN workflow_steps r ON (((r.task_id = q.task_id) AND (r.seq > q.seq) AND (r.turn = q.turn) AND (r.attempt = q.attempt) AND (r.kind = ANY (ARRAY['response_started'::text, 'response'::text, 'request_failed'::text])))))
  WHERE ((q.kind = 'request'::text) AND (NOT (EXISTS ( SELECT 1
           FROM workflow_steps e
          WHERE ((r.kind = 'response_started'::text) AND (e.task_id = r.task_id) AND (e.seq > r.seq) AND (e.turn = r.turn) AND (e.attempt = r.attempt) AND (e.kind = ANY (ARRAY['response_started'::text, 'response'::text, 'request_failed'::text])))))));
CREATE VIEW workflow_audit_steps AS
 SELECT s.task_id,
    s.seq,
    s.kind,
    ((to_timestamp(s.at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS at,
    s.actor,
    (((((((((((((((((('{"version":'::text || s.version) || COALESCE((',"turn":'::text || s.turn), ''::text)) || COALESCE((',"attempt":'::text || s.attempt), ''::text)) || COALESCE((',"input_tokens":'::text || s.input_tokens), ''::text)) || COALESCE((',"output_tokens":'::text || s.output_tokens), ''::text)) || COALESCE((',"call_id":'::text || (to_json(s.call_id))::text), ''::text)) || COALESCE((',"operation_id":'::text || (to_json(s.operation_id))::text), ''::text)) || COALESCE((',"response_id":'::text || (to_json(s.response_id))::text), ''::text)) || COALESCE((',"request_id":'::text || (to_json(s.request_id))::text), ''::text)) || COALESCE((',"item_id":'::text || (to_json(s.item_id))::text), ''::text)) || COALESCE((',"name":'::text || (to_json(s.name))::text), ''::text)) || COALESCE((',"status":'::text || (to_json(s.status))::text), ''::text)) || COALESCE((',"code":'::text || (to_json(s.code))::text), ''::text)) || COALESCE((',"sdk_version":'::text || (to_json(s.sdk_version))::text), ''::text)) || COALESCE((',"message":'::text || (to_json(s.message))::text), ''::text)) || COALESCE((',"facts":'::text || s.facts), ''::text)) || COALESCE((',"content":'::text || COALESCE(s.masked, s.content)), ''::text)) || '}'::text) AS payload,
    s.name,
    s.status,
    s.code
   FROM workflow_steps s;
CREATE TABLE workflow_tasks (
    id text NOT NULL,
    agent text NOT NULL,
    fingerprint text NOT NULL,
    status text NOT NULL,
    token integer NOT NULL,
    last_seq integer NOT NULL,
    tool_errors integer NOT NULL,
    created_at double precision NOT NULL,
    tenant text,
    parent_id text,
    code text,
    worker text,
    due_at double precision,
    operation_id text,
    operation_version integer,
    finished_at double precision,
    erased_at double precision
);
CREATE VIEW workflow_audit_tasks AS
 SELECT workflow_tasks.id AS task_id,
    workflow_tasks.agent,
    workflow_tasks.tenant,
    workflow_tasks.status,
        CASE
            WHEN (workflow_tasks.status = 'failed'::text) THEN workflow_tasks.code
            ELSE NULL::text
        END AS error_code,
    workflow_tasks.tool_errors,
    ((to_timestamp(workflow_tasks.created_at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS created_at,
    ((to_timestamp(workflow_tasks.finished_at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS finished_at,
        CASE
            WHEN (workflow_tasks.status = 'blocked'::text) THEN workflow_tasks.code
            ELSE NULL::text
        END AS blocked_reason,
    workflow_tasks.parent_id,
    ((to_timestamp(workflow_tasks.erased_at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS erased_at
   FROM workflow_tasks;
CREATE VIEW workflow_audit_validations AS
 SELECT workflow_steps.task_id,
    workflow_steps.turn,
    (workflow_steps.status = 'ok'::text) AS ok,
    workflow_steps.code AS error_type,
    workflow_steps.message,
    ((to_timestamp(workflow_steps.at) AT TIME ZONE 'UTC'::text))::timestamp(3) without time zone AS at
   FROM workflow_steps
  WHERE (workflow_steps.kind = 'validation'::text);
CREATE TABLE workflow_batches (
    prefix text NOT NULL,
    digest text NOT NULL,
    rough_digest text NOT NULL,
    created_at double precision NOT NULL,
    sample text
);
CREATE TABLE workflow_definitions (
    hash text NOT NULL,
    body text NOT NULL
);
CREATE SEQUENCE workflow_events_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE workflow_events_id_seq OWNED BY workflow_events.id;
CREATE TABLE workflow_keyed_tools (
    agent text NOT NULL,
    tool text NOT NULL,
    signature text NOT NULL
);
CREATE TABLE workflow_workers (
    id text NOT NULL,
    commits bigint NOT NULL,
    expires_at double precision NOT NULL,
    host text,
    lock_path text
);
ALTER TABLE ONLY workflow_events ALTER COLUMN id SET DEFAULT nextval('workflow_events_id_seq'::regclass);
INSERT INTO workflow_alembic_version VALUES ('0002');
INSERT INTO workflow_batches VALUES ('', '2b06dee252828eb24ceaaf9a73530d869f6dc71bf7a5ebd1df96f5ddf8720529', '27afe94917db8b08a33d6b54d91ba6c2f23a1b38d621c3eb5d99d408083b39b0', 1735689900.6097622, '{"58826b298a11ba8a":"row-2","d0b93a7e89ce9ff2":"row-1"}');
INSERT INTO workflow_definitions VALUES ('3bc8630f8379bd206b37', '{"model":"scripted","instructions":"Do as asked.","tools":[{"type":"function","name":"refund","description":"Refund an order.","parameters":{"type":"object","properties":{"order_id":{"type":"string"},"cents":{"type":"integer"}},"required":["order_id","cents"],"additionalProperties":false},"strict":true},{"type":"function","name":"mail","description":"Send an order''s receipt.","parameters":{"type":"object","properties":{"order_id":{"type":"string"}},"required":["order_id"],"additionalProperties":false},"strict":true}],"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"store":false,"include":["reasoning.encrypted_content"]}');
INSERT INTO workflow_events VALUES (1, 1735689900.4478426, 'operator', 'erase', 'erased', NULL, NULL, NULL, 'Asked to', NULL, NULL);
INSERT INTO workflow_keyed_tools VALUES ('shop', 'mail', 'function 8d12785db6ef4735(order_id: string) per tenant');
INSERT INTO workflow_keyed_tools VALUES ('shop', 'refund', 'key(order_id: string) per tenant');
INSERT INTO workflow_operations VALUES ('op_e38344a756da1d1cf6f1c481585c8646', 2, 'mail', 'write', 'unknown', 1, 'unknown', '1.897e99c5:worker-host:32003:5a92688b', 1735689601.8897917, 1735689671.8897917, NULL, '["U1","receipt"]', '0092fe4d2a206222', NULL, 'call_t0x3e3ad882df8e6b817653', NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_f4118efa20dcf1eaff750e1749f4cf67', 2, 'refund', 'write', 'succeeded', 1, 'completed', '', 1735689900.267979, 1735689970.267979, 'acme', 'C1', '7fbcf70c19cc6ed2', '["card"]', 'call_t0x87f22eee65b982bedf5d', 1735689900.2844024, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_c125186d847ee794cf8ec60e15eb0d0c', 2, 'mail', 'write', 'succeeded', 1, 'follow-up', '', 1735689900.364733, 1735689970.364733, 'acme', '["C1","receipt"]', 'af4207771e327658', NULL, 'call_t2xf7459ce93c11066145da', 1735689900.3712726, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_d0e7a4b3b646031f2c62a1d2350bceb7', 2, 'refund', 'write', 'succeeded', 1, 'erased', '', 1735689900.412329, 1735689970.412329, NULL, NULL, '32931c29a4bef72d', '["card"]', 'call_t0x4e4cc0b719f28cd02c3e', 1735689900.4176457, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_9baf62a5c70e1d575b92e2b9693ed605', 2, 'refund', 'write', 'succeeded', 1, 'row-1', '', 1735689900.652093, 1735689970.652093, NULL, 'B1', 'a9f5e58adb1383cd', '["card"]', 'call_t0x61e8eb7cbe6e952fa61a', 1735689900.6589637, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_9afa99a4c72548c892365731324190f7', 2, 'refund', 'write', 'succeeded', 1, 'failed', '', 1735689900.6896026, 1735689970.6896026, NULL, 'F1', '146b6ed5502aa4eb', '["card"]', 'call_t0x8537a278c98cc6b65879', 1735689900.692872, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_43df5a4808db579c2f408f493ac1c3c3', 2, 'refund', 'write', 'succeeded', 1, 'timer', '', 1735689900.709629, 1735689970.709629, NULL, 'T1', '6fb0c7b8215e8d3b', '["card"]', 'call_t0xb642cb80c1c3e2318974', 1735689900.7121747, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_d9d580f3b290f383f9413020d27bb9f7', 1, 'refund', 'write', 'started', 1, 'running', '1.a7bf195f:worker-host:32232:9defcb37', 1735690201.5744102, 1735690271.5744102, NULL, 'R1', '50f3bcdc4723cfd4', '["card"]', 'call_t0xc544c61dc047f910fb03', NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('unknown', 1, 'submitted', 1735689601.777154, 'worker-host:32003:5a92688b', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"mail U1"}', NULL);
INSERT INTO workflow_steps VALUES ('unknown', 2, 'request', 1735689601.777386, 'worker-host:32003:5a92688b', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('unknown', 3, 'response', 1735689601.8562353, 'worker-host:32003:5a92688b', 1, 1, 1, NULL, NULL, 'resp_9984bfe072a67ee12d533ceec7606421', 'req_1c7a89c4cba7746f553145d37a59b0cf', NULL, 'scripted', 'completed', NULL, NULL, 14, 90, NULL, NULL, NULL, '{"id":"resp_9984bfe072a67ee12d533ceec7606421","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x11ea02fd53a451b33a6b","encrypted_content":"InJzX3QweDExZWEwMmZkNTNhNDUxYjMzYTZiIg==.54c07b4c2a93a7e6"},{"type":"function_call","name":"mail","arguments":"{\"order_id\": \"U1\"}","status":"completed","id":"fc_t0x53118f6c04d01fa146e8r11ea02fd53a451b33a6b","call_id":"call_t0x3e3ad882df8e6b817653"}],"usage":{"total_tokens":104,"input_tokens":14,"output_tokens":90,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('unknown', 4, 'function_call', 1735689601.8563526, 'worker-host:32003:5a92688b', 1, 1, NULL, 'call_t0x3e3ad882df8e6b817653', NULL, 'resp_9984bfe072a67ee12d533ceec7606421', NULL, 'fc_t0x53118f6c04d01fa146e8r11ea02fd53a451b33a6b', 'mail', NULL, NULL, NULL, NULL, NULL, '{"declared":true}', NULL, NULL, '{"order_id": "U1"}', NULL);
INSERT INTO workflow_steps VALUES ('unknown', 5, 'tool_planned', 1735689601.8895605, 'worker-host:32003:5a92688b', 1, NULL, NULL, 'call_t0x3e3ad882df8e6b817653', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"0092fe4d2a206222"}', NULL, NULL, '["U1","receipt"]', NULL);
INSERT INTO workflow_steps VALUES ('unknown', 6, 'tool_started', 1735689601.8898692, 'worker-host:32003:5a92688b', 1, NULL, 1, 'call_t0x3e3ad882df8e6b817653', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689661.89}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('unknown', 7, 'resumed', 1735689900.123382, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'crash', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('unknown', 8, 'tool_finished', 1735689900.1422896, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t0x3e3ad882df8e6b817653', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', 'interrupted', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('unknown', 9, 'blocked', 1735689900.1476974, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0x3e3ad882df8e6b817653', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', NULL, 'outcome_unknown', NULL, NULL, NULL, NULL, 'mail was cut off, so nobody knows whether it took effect. It has no reconciler.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('waiting', 1, 'submitted', 1735689900.1666245, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"mail U1"}', NULL);
INSERT INTO workflow_steps VALUES ('waiting', 2, 'request', 1735689900.1667533, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('waiting', 3, 'response', 1735689900.1792388, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, 'resp_0ceb643841bb3561c717fa447bc57968', 'req_66468dc3a73395d35e710f455584b3db', NULL, 'scripted', 'completed', NULL, NULL, 14, 90, NULL, NULL, NULL, '{"id":"resp_0ceb643841bb3561c717fa447bc57968","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0xd8fbd0c60c940347bc75","encrypted_content":"InJzX3QweGQ4ZmJkMGM2MGM5NDAzNDdiYzc1Ig==.fe6c0184992089cd"},{"type":"function_call","name":"mail","arguments":"{\"order_id\": \"U1\"}","status":"completed","id":"fc_t0xdb8b6e465e31a9b7990brd8fbd0c60c940347bc75","call_id":"call_t0xd1fa74e1c29400f79902"}],"usage":{"total_tokens":104,"input_tokens":14,"output_tokens":90,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('waiting', 4, 'function_call', 1735689900.1793115, 'worker-host:31091:14688e95', 1, 1, NULL, 'call_t0xd1fa74e1c29400f79902', NULL, 'resp_0ceb643841bb3561c717fa447bc57968', NULL, 'fc_t0xdb8b6e465e31a9b7990brd8fbd0c60c940347bc75', 'mail', NULL, NULL, NULL, NULL, NULL, '{"declared":true}', NULL, NULL, '{"order_id": "U1"}', NULL);
INSERT INTO workflow_steps VALUES ('waiting', 5, 'tool_planned', 1735689900.1856997, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0xd1fa74e1c29400f79902', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"0092fe4d2a206222"}', NULL, NULL, '["U1","receipt"]', NULL);
INSERT INTO workflow_steps VALUES ('waiting', 6, 'waiting', 1735689900.1963832, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0xd1fa74e1c29400f79902', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', NULL, 'operation', NULL, NULL, NULL, NULL, 'Waiting for another call''s attempt at the same operation to be settled.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 1, 'submitted', 1735689900.2371936, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"tenant":"acme","names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund C1 500","context":{"user":"u1"},"metadata":{"n":1}}', NULL);
INSERT INTO workflow_steps VALUES ('completed', 2, 'request', 1735689900.2373548, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 3, 'response', 1735689900.253011, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, 'resp_6b11513b6c80b715b8956979ac7207c5', 'req_537cccf6c85f787aea2d1486d172a8e3', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, '{"id":"resp_6b11513b6c80b715b8956979ac7207c5","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x91c9bf6cbebfb32a87e8","encrypted_content":"InJzX3QweDkxYzliZjZjYmViZmIzMmE4N2U4Ig==.a0468cc1af6da129"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"C1\", \"cents\": 500}","status":"completed","id":"fc_t0xaafbfc327629a838256br91c9bf6cbebfb32a87e8","call_id":"call_t0x87f22eee65b982bedf5d"}],"usage":{"total_tokens":110,"input_tokens":16,"output_tokens":94,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('completed', 4, 'function_call', 1735689900.253142, 'worker-host:31091:14688e95', 1, 1, NULL, 'call_t0x87f22eee65b982bedf5d', NULL, 'resp_6b11513b6c80b715b8956979ac7207c5', NULL, 'fc_t0xaafbfc327629a838256br91c9bf6cbebfb32a87e8', 'refund', NULL, NULL, NULL, NULL, NULL, '{"declared":true}', NULL, NULL, '{"order_id": "C1", "cents": 500}', NULL);
INSERT INTO workflow_steps VALUES ('completed', 5, 'tool_planned', 1735689900.2534885, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0x87f22eee65b982bedf5d', 'op_f4118efa20dcf1eaff750e1749f4cf67', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"7fbcf70c19cc6ed2"}', NULL, NULL, '"C1"', NULL);
INSERT INTO workflow_steps VALUES ('completed', 6, 'tool_started', 1735689900.2680817, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t0x87f22eee65b982bedf5d', 'op_f4118efa20dcf1eaff750e1749f4cf67', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.268}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 7, 'tool_finished', 1735689900.2909107, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t0x87f22eee65b982bedf5d', 'op_f4118efa20dcf1eaff750e1749f4cf67', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 8, 'function_call_output', 1735689900.2909336, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0x87f22eee65b982bedf5d', 'op_f4118efa20dcf1eaff750e1749f4cf67', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, '{"call_id":"call_t0x87f22eee65b982bedf5d","ok":true,"data":{"refunded":500,"card":"***"},"error":{"code":null,"message":null,"retryable":false}}', '{"call_id":"call_t0x87f22eee65b982bedf5d","ok":true,"data":{"refunded":500,"card":"4242-4242"},"error":{"code":null,"message":null,"retryable":false}}', NULL);
INSERT INTO workflow_steps VALUES ('completed', 9, 'request', 1735689900.291122, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 10, 'response', 1735689900.3075461, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, 'resp_d71dd1ec9630f36b6cee1ce764006a5a', 'req_58606d01723fe6765a142c39164d75e9', NULL, 'scripted', 'completed', NULL, NULL, 176, 104, NULL, NULL, NULL, '{"id":"resp_d71dd1ec9630f36b6cee1ce764006a5a","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","role":"assistant","status":"completed","content":[{"type":"output_text","text":"{\"request\": \"refund C1 500\", \"note\": \"退款 isn''t \\\"late\\\";\\n\\\\ 100% \\u0000 🙂\", \"reports\": [{\"call_id\": \"call_t0x87f22eee65b982bedf5d\", \"status\": \"ok\", \"data\": null, \"error\": null}]}","annotations":[],"logprobs":[]}],"id":"msg_t1xebece7e04843e26181d0"}],"usage":{"total_tokens":280,"input_tokens":176,"output_tokens":104,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('completed', 11, 'validation', 1735689900.312223, 'worker-host:31091:14688e95', 1, 2, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 12, 'completed', 1735689900.3122363, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"answer":{"request":"refund C1 500","note":"退款 isn''t \"late\";\n\\ 100% \u0000 🙂","reports":[{"call_id":"call_t0x87f22eee65b982bedf5d","status":"ok","data":null,"error":null}]}}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 1, 'submitted', 1735689900.3217523, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"tenant":"acme","parent":["completed",12],"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"mail C1"}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 2, 'request', 1735689900.3437464, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 3, 'response', 1735689900.3574796, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, 'resp_610f38b5eec91b5c3e9c61690bf5fcd8', 'req_046be5e9c0ad618ba3e5c5b8b022172c', NULL, 'scripted', 'completed', NULL, NULL, 290, 90, NULL, NULL, NULL, '{"id":"resp_610f38b5eec91b5c3e9c61690bf5fcd8","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t2x752682ec741898a62c57","encrypted_content":"InJzX3QyeDc1MjY4MmVjNzQxODk4YTYyYzU3Ig==.d5ea62104feaa5d7"},{"type":"function_call","name":"mail","arguments":"{\"order_id\": \"C1\"}","status":"completed","id":"fc_t2x663f1c330c63eeda9f0br752682ec741898a62c57","call_id":"call_t2xf7459ce93c11066145da"}],"usage":{"total_tokens":380,"input_tokens":290,"output_tokens":90,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 4, 'function_call', 1735689900.357563, 'worker-host:31091:14688e95', 1, 1, NULL, 'call_t2xf7459ce93c11066145da', NULL, 'resp_610f38b5eec91b5c3e9c61690bf5fcd8', NULL, 'fc_t2x663f1c330c63eeda9f0br752682ec741898a62c57', 'mail', NULL, NULL, NULL, NULL, NULL, '{"declared":true}', NULL, NULL, '{"order_id": "C1"}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 5, 'tool_planned', 1735689900.3645637, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t2xf7459ce93c11066145da', 'op_c125186d847ee794cf8ec60e15eb0d0c', NULL, NULL, NULL, 'mail', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"af4207771e327658"}', NULL, NULL, '["C1","receipt"]', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 6, 'tool_started', 1735689900.3647966, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t2xf7459ce93c11066145da', 'op_c125186d847ee794cf8ec60e15eb0d0c', NULL, NULL, NULL, 'mail', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.365}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 7, 'tool_finished', 1735689900.3713236, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t2xf7459ce93c11066145da', 'op_c125186d847ee794cf8ec60e15eb0d0c', NULL, NULL, NULL, 'mail', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 8, 'function_call_output', 1735689900.371333, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t2xf7459ce93c11066145da', 'op_c125186d847ee794cf8ec60e15eb0d0c', NULL, NULL, NULL, 'mail', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"call_id":"call_t2xf7459ce93c11066145da","ok":true,"data":"sent","error":{"code":null,"message":null,"retryable":false}}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 9, 'request', 1735689900.371408, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 10, 'response', 1735689900.3808541, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, 'resp_986c0dcea3fd74ea3855d5bd4c4e8bcd', 'req_da1ea331e3536b9b46a10a9f4846187a', NULL, 'scripted', 'completed', NULL, NULL, 438, 102, NULL, NULL, NULL, '{"id":"resp_986c0dcea3fd74ea3855d5bd4c4e8bcd","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","role":"assistant","status":"completed","content":[{"type":"output_text","text":"{\"request\": \"mail C1\", \"note\": \"退款 isn''t \\\"late\\\";\\n\\\\ 100% \\u0000 🙂\", \"reports\": [{\"call_id\": \"call_t2xf7459ce93c11066145da\", \"status\": \"ok\", \"data\": null, \"error\": null}]}","annotations":[],"logprobs":[]}],"id":"msg_t3x402c002ddac6a9840592"}],"usage":{"total_tokens":540,"input_tokens":438,"output_tokens":102,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 11, 'validation', 1735689900.381226, 'worker-host:31091:14688e95', 1, 2, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 12, 'completed', 1735689900.381231, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"answer":{"request":"mail C1","note":"退款 isn''t \"late\";\n\\ 100% \u0000 🙂","reports":[{"call_id":"call_t2xf7459ce93c11066145da","status":"ok","data":null,"error":null}]}}', NULL);
INSERT INTO workflow_steps VALUES ('timer', 7, 'tool_finished', 1735689900.712214, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t0xb642cb80c1c3e2318974', 'op_43df5a4808db579c2f408f493ac1c3c3', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 2, 'request', 1735689900.3966382, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 6, 'tool_started', 1735689900.4124126, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t0x4e4cc0b719f28cd02c3e', 'op_d0e7a4b3b646031f2c62a1d2350bceb7', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.412}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 7, 'tool_finished', 1735689900.4176884, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t0x4e4cc0b719f28cd02c3e', 'op_d0e7a4b3b646031f2c62a1d2350bceb7', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 9, 'request', 1735689900.4178038, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 11, 'validation', 1735689900.4289856, 'worker-host:31091:14688e95', 1, 2, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 1, 'submitted', 1735689900.3965135, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 3, 'response', 1735689900.4031093, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, 'resp_2ce66407acfde0f4dfbd239c6ca81226', 'req_ea2a177adce4527bf305d28e0c4f0dcb', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 4, 'function_call', 1735689900.4031887, 'worker-host:31091:14688e95', 1, 1, NULL, 'call_t0x4e4cc0b719f28cd02c3e', NULL, 'resp_2ce66407acfde0f4dfbd239c6ca81226', NULL, 'fc_t0x1dba3bbb60b4d04da0b8r3964bdf7298e5a23b788', 'refund', NULL, NULL, NULL, NULL, NULL, '{"declared":true}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 5, 'tool_planned', 1735689900.4033723, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0x4e4cc0b719f28cd02c3e', 'op_d0e7a4b3b646031f2c62a1d2350bceb7', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"32931c29a4bef72d"}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 8, 'function_call_output', 1735689900.4176993, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0x4e4cc0b719f28cd02c3e', 'op_d0e7a4b3b646031f2c62a1d2350bceb7', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 10, 'response', 1735689900.428543, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, 'resp_a7ac1e29977cd2feb54e42e253b7dc94', 'req_fc5b7b919cfd6a1b15e6aaed8df95d68', NULL, 'scripted', 'completed', NULL, NULL, 176, 104, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 12, 'completed', 1735689900.4289951, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('approval', 1, 'submitted', 1735689900.4853666, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund A1 20000"}', NULL);
INSERT INTO workflow_steps VALUES ('approval', 2, 'request', 1735689900.4855082, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 8, 'function_call_output', 1735689900.6590207, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0x61e8eb7cbe6e952fa61a', 'op_9baf62a5c70e1d575b92e2b9693ed605', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, '{"call_id":"call_t0x61e8eb7cbe6e952fa61a","ok":true,"data":{"refunded":100,"card":"***"},"error":{"code":null,"message":null,"retryable":false}}', '{"call_id":"call_t0x61e8eb7cbe6e952fa61a","ok":true,"data":{"refunded":100,"card":"4242-4242"},"error":{"code":null,"message":null,"retryable":false}}', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 9, 'request', 1735689900.6591315, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 5, 'tool_planned', 1735689900.7057335, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0xb642cb80c1c3e2318974', 'op_43df5a4808db579c2f408f493ac1c3c3', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"6fb0c7b8215e8d3b"}', NULL, NULL, '"T1"', NULL);
INSERT INTO workflow_steps VALUES ('approval', 3, 'response', 1735689900.4990635, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, 'resp_12462dfc4a35a8d2043cf901494f94ca', 'req_07fba399688dabbee70f8a88b1491c91', NULL, 'scripted', 'completed', NULL, NULL, 16, 95, NULL, NULL, NULL, '{"id":"resp_12462dfc4a35a8d2043cf901494f94ca","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0xa52e532b84dcb64f4ef8","encrypted_content":"InJzX3QweGE1MmU1MzJiODRkY2I2NGY0ZWY4Ig==.52422e099c955baa"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"A1\", \"cents\": 20000}","status":"completed","id":"fc_t0x59d614f1d2cae7a607e1ra52e532b84dcb64f4ef8","call_id":"call_t0xf419b9a9f5d2fb1c70d4"}],"usage":{"total_tokens":111,"input_tokens":16,"output_tokens":95,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('approval', 4, 'function_call', 1735689900.499153, 'worker-host:31091:14688e95', 1, 1, NULL, 'call_t0xf419b9a9f5d2fb1c70d4', NULL, 'resp_12462dfc4a35a8d2043cf901494f94ca', NULL, 'fc_t0x59d614f1d2cae7a607e1ra52e532b84dcb64f4ef8', 'refund', NULL, NULL, NULL, NULL, NULL, '{"declared":true}', NULL, NULL, '{"order_id": "A1", "cents": 20000}', NULL);
INSERT INTO workflow_steps VALUES ('approval', 5, 'tool_planned', 1735689900.499338, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0xf419b9a9f5d2fb1c70d4', 'op_f8b9d4292535422398d2cfd31d041437', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"f10c02700af03197"}', NULL, NULL, '"A1"', NULL);
INSERT INTO workflow_steps VALUES ('approval', 6, 'blocked', 1735689900.5103254, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0xf419b9a9f5d2fb1c70d4', 'op_f8b9d4292535422398d2cfd31d041437', NULL, NULL, NULL, 'refund', NULL, 'approval', NULL, NULL, NULL, NULL, 'refund needs approval.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 1, 'submitted', 1735689900.5234091, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund X1 20000"}', NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 2, 'request', 1735689900.5235405, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 3, 'response', 1735689900.5352788, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, 'resp_3fc592de28c63e00f2673dd4adfb3619', 'req_87b204ea7f25a91e31ec1331c2589163', NULL, 'scripted', 'completed', NULL, NULL, 16, 95, NULL, NULL, NULL, '{"id":"resp_3fc592de28c63e00f2673dd4adfb3619","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x8d5b5a4c0ce5315cfa73","encrypted_content":"InJzX3QweDhkNWI1YTRjMGNlNTMxNWNmYTczIg==.60865f75cc346f1e"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"X1\", \"cents\": 20000}","status":"completed","id":"fc_t0x5bb342cbbfcfe37b769br8d5b5a4c0ce5315cfa73","call_id":"call_t0xe1bd21605efc6c0dc058"}],"usage":{"total_tokens":111,"input_tokens":16,"output_tokens":95,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 4, 'function_call', 1735689900.5353615, 'worker-host:31091:14688e95', 1, 1, NULL, 'call_t0xe1bd21605efc6c0dc058', NULL, 'resp_3fc592de28c63e00f2673dd4adfb3619', NULL, 'fc_t0x5bb342cbbfcfe37b769br8d5b5a4c0ce5315cfa73', 'refund', NULL, NULL, NULL, NULL, NULL, '{"declared":true}', NULL, NULL, '{"order_id": "X1", "cents": 20000}', NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 5, 'tool_planned', 1735689900.5355542, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0xe1bd21605efc6c0dc058', 'op_ccff6a8ffee8803e734db57e671483b9', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"2c5f485d4956520e"}', NULL, NULL, '"X1"', NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 6, 'blocked', 1735689900.5492904, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0xe1bd21605efc6c0dc058', 'op_ccff6a8ffee8803e734db57e671483b9', NULL, NULL, NULL, 'refund', NULL, 'approval', NULL, NULL, NULL, NULL, 'refund needs approval.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 7, 'decision', 1735689900.5699527, 'operator', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'cancel', NULL, NULL, NULL, NULL, NULL, '{"model":"idle","calls":{"call_t0xe1bd21605efc6c0dc058":"not_started"}}', 'A mistake', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 1, 'submitted', 1735689900.6149049, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund B1 100"}', NULL);
INSERT INTO workflow_steps VALUES ('row-2', 1, 'submitted', 1735689900.6149049, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund B2 200"}', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 2, 'request', 1735689900.6361854, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 3, 'response', 1735689900.6467693, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, 'resp_9d0e025d991b0b230a6ec652d5202174', 'req_683a1d779fc1f286e1c944f755a10b2b', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, '{"id":"resp_9d0e025d991b0b230a6ec652d5202174","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0xe660b34cd0e4774be2ce","encrypted_content":"InJzX3QweGU2NjBiMzRjZDBlNDc3NGJlMmNlIg==.234d866002add552"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"B1\", \"cents\": 100}","status":"completed","id":"fc_t0x09a2a8337220b19ef592re660b34cd0e4774be2ce","call_id":"call_t0x61e8eb7cbe6e952fa61a"}],"usage":{"total_tokens":110,"input_tokens":16,"output_tokens":94,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 4, 'function_call', 1735689900.646872, 'worker-host:31091:14688e95', 1, 1, NULL, 'call_t0x61e8eb7cbe6e952fa61a', NULL, 'resp_9d0e025d991b0b230a6ec652d5202174', NULL, 'fc_t0x09a2a8337220b19ef592re660b34cd0e4774be2ce', 'refund', NULL, NULL, NULL, NULL, NULL, '{"declared":true}', NULL, NULL, '{"order_id": "B1", "cents": 100}', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 5, 'tool_planned', 1735689900.6471481, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0x61e8eb7cbe6e952fa61a', 'op_9baf62a5c70e1d575b92e2b9693ed605', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"a9f5e58adb1383cd"}', NULL, NULL, '"B1"', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 6, 'tool_started', 1735689900.6521573, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t0x61e8eb7cbe6e952fa61a', 'op_9baf62a5c70e1d575b92e2b9693ed605', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.652}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 7, 'tool_finished', 1735689900.6590092, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t0x61e8eb7cbe6e952fa61a', 'op_9baf62a5c70e1d575b92e2b9693ed605', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 6, 'tool_started', 1735689900.7096813, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t0xb642cb80c1c3e2318974', 'op_43df5a4808db579c2f408f493ac1c3c3', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.71}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 10, 'response', 1735689900.6708102, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, 'resp_85b3a030a38b8dc08b75b41cbfc8a676', 'req_bb55d6e8a90e1e16b980b463d276e2f8', NULL, 'scripted', 'completed', NULL, NULL, 176, 104, NULL, NULL, NULL, '{"id":"resp_85b3a030a38b8dc08b75b41cbfc8a676","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","role":"assistant","status":"completed","content":[{"type":"output_text","text":"{\"request\": \"refund B1 100\", \"note\": \"退款 isn''t \\\"late\\\";\\n\\\\ 100% \\u0000 🙂\", \"reports\": [{\"call_id\": \"call_t0x61e8eb7cbe6e952fa61a\", \"status\": \"ok\", \"data\": null, \"error\": null}]}","annotations":[],"logprobs":[]}],"id":"msg_t1xa5cb87e94386fef13ed1"}],"usage":{"total_tokens":280,"input_tokens":176,"output_tokens":104,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 11, 'validation', 1735689900.6721776, 'worker-host:31091:14688e95', 1, 2, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 12, 'completed', 1735689900.6721895, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"answer":{"request":"refund B1 100","note":"退款 isn''t \"late\";\n\\ 100% \u0000 🙂","reports":[{"call_id":"call_t0x61e8eb7cbe6e952fa61a","status":"ok","data":null,"error":null}]}}', NULL);
INSERT INTO workflow_steps VALUES ('queued', 1, 'submitted', 1735689900.6753113, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund Q1 500"}', NULL);
INSERT INTO workflow_steps VALUES ('failed', 1, 'submitted', 1735689900.6816266, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund F1 500"}', NULL);
INSERT INTO workflow_steps VALUES ('failed', 2, 'request', 1735689900.681754, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('failed', 3, 'response', 1735689900.686294, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, 'resp_dc579a17ac2e261d42fa19e7d6ebf058', 'req_9d08113796b7378008eae336b390c6c0', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, '{"id":"resp_dc579a17ac2e261d42fa19e7d6ebf058","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x56947cb4ad72a20c9284","encrypted_content":"InJzX3QweDU2OTQ3Y2I0YWQ3MmEyMGM5Mjg0Ig==.20b58b86e3be1486"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"F1\", \"cents\": 500}","status":"completed","id":"fc_t0xba564db9fc2e96d79b6er56947cb4ad72a20c9284","call_id":"call_t0x8537a278c98cc6b65879"}],"usage":{"total_tokens":110,"input_tokens":16,"output_tokens":94,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('failed', 4, 'function_call', 1735689900.686369, 'worker-host:31091:14688e95', 1, 1, NULL, 'call_t0x8537a278c98cc6b65879', NULL, 'resp_dc579a17ac2e261d42fa19e7d6ebf058', NULL, 'fc_t0xba564db9fc2e96d79b6er56947cb4ad72a20c9284', 'refund', NULL, NULL, NULL, NULL, NULL, '{"declared":true}', NULL, NULL, '{"order_id": "F1", "cents": 500}', NULL);
INSERT INTO workflow_steps VALUES ('failed', 5, 'tool_planned', 1735689900.686536, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0x8537a278c98cc6b65879', 'op_9afa99a4c72548c892365731324190f7', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"146b6ed5502aa4eb"}', NULL, NULL, '"F1"', NULL);
INSERT INTO workflow_steps VALUES ('failed', 6, 'tool_started', 1735689900.6896582, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t0x8537a278c98cc6b65879', 'op_9afa99a4c72548c892365731324190f7', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.69}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('failed', 7, 'tool_finished', 1735689900.6929083, 'worker-host:31091:14688e95', 1, NULL, 1, 'call_t0x8537a278c98cc6b65879', 'op_9afa99a4c72548c892365731324190f7', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('failed', 8, 'function_call_output', 1735689900.6929166, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0x8537a278c98cc6b65879', 'op_9afa99a4c72548c892365731324190f7', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, '{"call_id":"call_t0x8537a278c98cc6b65879","ok":true,"data":{"refunded":500,"card":"***"},"error":{"code":null,"message":null,"retryable":false}}', '{"call_id":"call_t0x8537a278c98cc6b65879","ok":true,"data":{"refunded":500,"card":"4242-4242"},"error":{"code":null,"message":null,"retryable":false}}', NULL);
INSERT INTO workflow_steps VALUES ('failed', 9, 'request', 1735689900.693006, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('failed', 10, 'request_failed', 1735689900.6971734, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, NULL, 'req_9f4deef445c28f807d9bb4071fdca06d', NULL, NULL, 'rejected', 'REQUEST_REJECTED', NULL, NULL, NULL, '{"api_code":"invalid_prompt","http_status":400}', 'The scripted request failed.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('failed', 11, 'failed', 1735689900.697216, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'REQUEST_REJECTED', NULL, NULL, NULL, NULL, 'The scripted request failed.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 1, 'submitted', 1735689900.6993058, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund T1 500"}', NULL);
INSERT INTO workflow_steps VALUES ('timer', 2, 'request', 1735689900.6994033, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 3, 'response', 1735689900.705468, 'worker-host:31091:14688e95', 1, 1, 1, NULL, NULL, 'resp_b809231ed4fa735f10d105d03212c8a8', 'req_cd67538304cb89a2d0e3dc3b5e41e93b', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, '{"id":"resp_b809231ed4fa735f10d105d03212c8a8","object":"response","created_at":1798726268,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x1bd2f0a4ab88ee87e539","encrypted_content":"InJzX3QweDFiZDJmMGE0YWI4OGVlODdlNTM5Ig==.f67ab0752cadf052"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"T1\", \"cents\": 500}","status":"completed","id":"fc_t0xaa0dcd867cd1e94f22cfr1bd2f0a4ab88ee87e539","call_id":"call_t0xb642cb80c1c3e2318974"}],"usage":{"total_tokens":110,"input_tokens":16,"output_tokens":94,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('timer', 4, 'function_call', 1735689900.7055514, 'worker-host:31091:14688e95', 1, 1, NULL, 'call_t0xb642cb80c1c3e2318974', NULL, 'resp_b809231ed4fa735f10d105d03212c8a8', NULL, 'fc_t0xaa0dcd867cd1e94f22cfr1bd2f0a4ab88ee87e539', 'refund', NULL, NULL, NULL, NULL, NULL, '{"declared":true}', NULL, NULL, '{"order_id": "T1", "cents": 500}', NULL);
INSERT INTO workflow_steps VALUES ('timer', 8, 'function_call_output', 1735689900.712223, 'worker-host:31091:14688e95', 1, NULL, NULL, 'call_t0xb642cb80c1c3e2318974', 'op_43df5a4808db579c2f408f493ac1c3c3', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, '{"call_id":"call_t0xb642cb80c1c3e2318974","ok":true,"data":{"refunded":500,"card":"***"},"error":{"code":null,"message":null,"retryable":false}}', '{"call_id":"call_t0xb642cb80c1c3e2318974","ok":true,"data":{"refunded":500,"card":"4242-4242"},"error":{"code":null,"message":null,"retryable":false}}', NULL);
INSERT INTO workflow_steps VALUES ('timer', 9, 'request', 1735689900.7123156, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 10, 'request_failed', 1735689900.7192357, 'worker-host:31091:14688e95', 1, 2, 1, NULL, NULL, NULL, 'req_9b8956ae931864f36a164c31d2a32b7d', NULL, NULL, 'transient', NULL, NULL, NULL, NULL, '{"http_status":503,"retry_at":1735690400.7191882}', 'The scripted request failed.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 11, 'waiting', 1735689900.719303, 'worker-host:31091:14688e95', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'backoff', NULL, NULL, NULL, '{"until":1735690400.7191882}', 'Waiting before the next try.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('running', 1, 'submitted', 1735690201.2861018, 'worker-host:32232:9defcb37', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund R1 500"}', NULL);
INSERT INTO workflow_steps VALUES ('running', 2, 'request', 1735690201.2862926, 'worker-host:32232:9defcb37', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","history":"local","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('running', 3, 'response', 1735690201.5531585, 'worker-host:32232:9defcb37', 1, 1, 1, NULL, NULL, 'resp_e3f3c7b4b4dd721b0788f0ca5f8a75a8', 'req_3edbd99e162947f0d628e8d9e8e17a05', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, '{"id":"resp_e3f3c7b4b4dd721b0788f0ca5f8a75a8","object":"response","created_at":1798726272,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x652b8555a98adc4ae85f","encrypted_content":"InJzX3QweDY1MmI4NTU1YTk4YWRjNGFlODVmIg==.a318f441fb6a12ee"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"R1\", \"cents\": 500}","status":"completed","id":"fc_t0xf650b2b50fcc3cbd3ac5r652b8555a98adc4ae85f","call_id":"call_t0xc544c61dc047f910fb03"}],"usage":{"total_tokens":110,"input_tokens":16,"output_tokens":94,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('running', 4, 'function_call', 1735690201.5532837, 'worker-host:32232:9defcb37', 1, 1, NULL, 'call_t0xc544c61dc047f910fb03', NULL, 'resp_e3f3c7b4b4dd721b0788f0ca5f8a75a8', NULL, 'fc_t0xf650b2b50fcc3cbd3ac5r652b8555a98adc4ae85f', 'refund', NULL, NULL, NULL, NULL, NULL, '{"declared":true}', NULL, NULL, '{"order_id": "R1", "cents": 500}', NULL);
INSERT INTO workflow_steps VALUES ('running', 5, 'tool_planned', 1735690201.5535624, 'worker-host:32232:9defcb37', 1, NULL, NULL, 'call_t0xc544c61dc047f910fb03', 'op_d9d580f3b290f383f9413020d27bb9f7', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"50f3bcdc4723cfd4"}', NULL, NULL, '"R1"', NULL);
INSERT INTO workflow_steps VALUES ('running', 6, 'tool_started', 1735690201.5744882, 'worker-host:32232:9defcb37', 1, NULL, 1, 'call_t0xc544c61dc047f910fb03', 'op_d9d580f3b290f383f9413020d27bb9f7', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735690261.574}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('failed', 'shop', 'cdf57d718e11a899dd7e2411432babf1', 'failed', 2, 11, 0, 1735689900.6815941, NULL, NULL, 'REQUEST_REJECTED', NULL, NULL, NULL, NULL, 1735689900.697216, NULL);
INSERT INTO workflow_tasks VALUES ('unknown', 'shop', '8346013b2a02e84cd58054960824d32d', 'blocked', 4, 9, 0, 1735689600.001039, NULL, NULL, 'outcome_unknown', NULL, NULL, 'op_e38344a756da1d1cf6f1c481585c8646', 2, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('timer', 'shop', '71209a3277560346f3a8972bf5902f4e', 'waiting', 2, 11, 0, 1735689900.6992812, NULL, NULL, 'backoff', NULL, 1735690400.7191882, NULL, NULL, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('waiting', 'shop', '8346013b2a02e84cd58054960824d32d', 'waiting', 2, 6, 0, 1735689900.166588, NULL, NULL, 'operation', NULL, NULL, 'op_e38344a756da1d1cf6f1c481585c8646', 2, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('running', 'shop', 'dba037a2bb3caf0f2409706578eef21c', 'running', 1, 6, 0, 1735690200.000917, NULL, NULL, NULL, 'worker-host:32232:9defcb37', NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('completed', 'shop', 'd5a6747d42864e3a0b829de159d8cd1c', 'completed', 2, 12, 0, 1735689900.237156, 'acme', NULL, NULL, NULL, NULL, NULL, NULL, 1735689900.3122363, NULL);
INSERT INTO workflow_tasks VALUES ('follow-up', 'shop', '629edb0cd6f071672e3909687c1e03ca', 'completed', 2, 12, 0, 1735689900.3217523, 'acme', 'completed', NULL, NULL, NULL, NULL, NULL, 1735689900.381231, NULL);
INSERT INTO workflow_tasks VALUES ('erased', 'shop', '612f65b00d010fe3506f21aaefea90a4', 'completed', 2, 12, 0, 1735689900.3964784, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1735689900.4289951, 1735689900.4478426);
INSERT INTO workflow_tasks VALUES ('approval', 'shop', '99133408276373b1e3b0625f6cfc944f', 'blocked', 2, 6, 0, 1735689900.4853234, NULL, NULL, 'approval', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('cancelled', 'shop', 'ef4651d1df71153927cd5b3b0e0dd3b3', 'cancelled', 3, 7, 0, 1735689900.5233731, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1735689900.5699527, NULL);
INSERT INTO workflow_tasks VALUES ('row-2', 'shop', '39fa432c928e4560d06f2af14d232cb2', 'queued', 0, 1, 0, 1735689900.6149049, NULL, NULL, NULL, NULL, 1735689900.6149049, NULL, NULL, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('row-1', 'shop', '045b2b504232ec971487e83316b6bebf', 'completed', 2, 12, 0, 1735689900.6149049, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1735689900.6721895, NULL);
INSERT INTO workflow_tasks VALUES ('queued', 'shop', '98429ca1a5833a35f003cef62c935fb4', 'queued', 0, 1, 0, 1735689900.6753113, NULL, NULL, NULL, NULL, 1735689900.6753113, NULL, NULL, NULL, NULL);
INSERT INTO workflow_workers VALUES ('worker-host:32232:9defcb37', 4, 1735690231.5745614, 'worker-host', '/tmp/workflow-worker-kw9j6x51/lock');
SELECT pg_catalog.setval('workflow_events_id_seq', 1, true);
ALTER TABLE ONLY workflow_alembic_version
    ADD CONSTRAINT workflow_alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY workflow_batches
    ADD CONSTRAINT workflow_batches_pkey PRIMARY KEY (prefix, digest);
ALTER TABLE ONLY workflow_definitions
    ADD CONSTRAINT workflow_definitions_pkey PRIMARY KEY (hash);
ALTER TABLE ONLY workflow_events
    ADD CONSTRAINT workflow_events_pkey PRIMARY KEY (id);
ALTER TABLE ONLY workflow_keyed_tools
    ADD CONSTRAINT workflow_keyed_tools_pkey PRIMARY KEY (agent, tool);
ALTER TABLE ONLY workflow_operations
    ADD CONSTRAINT workflow_operations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY workflow_steps
    ADD CONSTRAINT workflow_steps_pkey PRIMARY KEY (task_id, seq);
ALTER TABLE ONLY workflow_tasks
    ADD CONSTRAINT workflow_tasks_pkey PRIMARY KEY (id);
ALTER TABLE ONLY workflow_workers
    ADD CONSTRAINT workflow_workers_pkey PRIMARY KEY (id);
CREATE INDEX workflow_events_operation ON workflow_events USING btree (operation_id);
CREATE INDEX workflow_events_task ON workflow_events USING btree (task_id);
CREATE INDEX workflow_steps_call_id ON workflow_steps USING btree (call_id, task_id) WHERE ((kind = 'function_call'::text) OR (kind = 'mcp_approval_request'::text));
CREATE INDEX workflow_steps_operation_id ON workflow_steps USING btree (operation_id) WHERE (((kind = 'tool_planned'::text) OR (kind = 'decision'::text)) AND (operation_id IS NOT NULL));
CREATE INDEX workflow_steps_request_id ON workflow_steps USING btree (request_id) WHERE (request_id IS NOT NULL);
CREATE INDEX workflow_steps_response_id ON workflow_steps USING btree (response_id) WHERE (response_id IS NOT NULL);
CREATE INDEX workflow_tasks_created ON workflow_tasks USING btree (created_at, id);
CREATE INDEX workflow_tasks_due ON workflow_tasks USING btree (agent, due_at) WHERE (due_at IS NOT NULL);
CREATE INDEX workflow_tasks_follow_ups ON workflow_tasks USING btree (parent_id) WHERE (parent_id IS NOT NULL);
CREATE INDEX workflow_tasks_held ON workflow_tasks USING btree (worker) WHERE (worker IS NOT NULL);
CREATE INDEX workflow_tasks_on_operation ON workflow_tasks USING btree (operation_id) WHERE (operation_id IS NOT NULL);
CREATE TRIGGER workflow_events_no_delete BEFORE DELETE OR TRUNCATE ON workflow_events FOR EACH STATEMENT EXECUTE FUNCTION workflow_events_guard();
CREATE TRIGGER workflow_events_no_update BEFORE UPDATE ON workflow_events FOR EACH ROW EXECUTE FUNCTION workflow_events_guard();
CREATE TRIGGER workflow_steps_no_delete BEFORE DELETE OR TRUNCATE ON workflow_steps FOR EACH STATEMENT EXECUTE FUNCTION workflow_steps_guard();
CREATE TRIGGER workflow_steps_no_update BEFORE UPDATE ON workflow_steps FOR EACH ROW EXECUTE FUNCTION workflow_steps_guard();
