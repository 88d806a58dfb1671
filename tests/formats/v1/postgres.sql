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
INSERT INTO workflow_batches VALUES ('', '2b06dee252828eb24ceaaf9a73530d869f6dc71bf7a5ebd1df96f5ddf8720529', '42d45d020e2a1791f4bc0179073f740a41b5dcbd7398638d7eedda578fd578bd-3c8b3c8802d74cbcf9877ac6a5c733fc807bfa019487ff87db513187064606eb', 1735689900.4172108, '{"58826b298a11ba8a":"row-2","d0b93a7e89ce9ff2":"row-1"}');
INSERT INTO workflow_definitions VALUES ('3bc8630f8379bd206b37', '{"model":"scripted","instructions":"Do as asked.","tools":[{"type":"function","name":"refund","description":"Refund an order.","parameters":{"type":"object","properties":{"order_id":{"type":"string"},"cents":{"type":"integer"}},"required":["order_id","cents"],"additionalProperties":false},"strict":true},{"type":"function","name":"mail","description":"Send an order''s receipt.","parameters":{"type":"object","properties":{"order_id":{"type":"string"}},"required":["order_id"],"additionalProperties":false},"strict":true}],"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"store":false,"include":["reasoning.encrypted_content"]}');
INSERT INTO workflow_events VALUES (1, 1735689900.316742, 'operator', 'erase', 'erased', NULL, NULL, NULL, 'Asked to', NULL, NULL);
INSERT INTO workflow_keyed_tools VALUES ('shop', 'mail', 'function 8d12785db6ef4735(order_id: string) per tenant');
INSERT INTO workflow_keyed_tools VALUES ('shop', 'refund', 'key(order_id: string) per tenant');
INSERT INTO workflow_operations VALUES ('op_e38344a756da1d1cf6f1c481585c8646', 2, 'mail', 'write', 'unknown', 1, 'unknown', '1.2f26ce72:worker-host:18722:b176fd64', 1735689600.7841778, 1735689670.7841778, NULL, '["U1","receipt"]', '0092fe4d2a206222', NULL, 'call_t0x6946f3ab0cc6e0506005', NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_f4118efa20dcf1eaff750e1749f4cf67', 2, 'refund', 'write', 'succeeded', 1, 'completed', '', 1735689900.216698, 1735689970.216698, 'acme', 'C1', '7fbcf70c19cc6ed2', '["card"]', 'call_t0x268a50dca8d84b094b46', 1735689900.223504, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_c125186d847ee794cf8ec60e15eb0d0c', 2, 'mail', 'write', 'succeeded', 1, 'follow-up', '', 1735689900.2675018, 1735689970.2675018, 'acme', '["C1","receipt"]', 'af4207771e327658', NULL, 'call_t2xa2102c3ccf255814e16e', 1735689900.2717228, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_d0e7a4b3b646031f2c62a1d2350bceb7', 2, 'refund', 'write', 'succeeded', 1, 'erased', '', 1735689900.2996573, 1735689970.2996573, NULL, NULL, '32931c29a4bef72d', '["card"]', 'call_t0x6293e01eeaa3ad90b45e', 1735689900.3043709, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_9baf62a5c70e1d575b92e2b9693ed605', 2, 'refund', 'write', 'succeeded', 1, 'row-1', '', 1735689900.4559, 1735689970.4559, NULL, 'B1', 'a9f5e58adb1383cd', '["card"]', 'call_t0xd462d9958b74e41f8717', 1735689900.4627264, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_9afa99a4c72548c892365731324190f7', 2, 'refund', 'write', 'succeeded', 1, 'failed', '', 1735689900.5070636, 1735689970.5070636, NULL, 'F1', '146b6ed5502aa4eb', '["card"]', 'call_t0x401241d3069e62659251', 1735689900.5121777, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_43df5a4808db579c2f408f493ac1c3c3', 2, 'refund', 'write', 'succeeded', 1, 'timer', '', 1735689900.5443614, 1735689970.5443614, NULL, 'T1', '6fb0c7b8215e8d3b', '["card"]', 'call_t0x94063e2e1ef37864dd2f', 1735689900.549556, 'tool', 8, NULL, NULL);
INSERT INTO workflow_operations VALUES ('op_d9d580f3b290f383f9413020d27bb9f7', 1, 'refund', 'write', 'started', 1, 'running', '1.bae01781:worker-host:18751:a70e21a2', 1735690200.7943223, 1735690270.7943223, NULL, 'R1', '50f3bcdc4723cfd4', '["card"]', 'call_t0xf7a93f1b22f387800e45', NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('unknown', 1, 'submitted', 1735689600.7374067, 'worker-host:18722:b176fd64', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"mail U1"}', NULL);
INSERT INTO workflow_steps VALUES ('unknown', 2, 'request', 1735689600.7377977, 'worker-host:18722:b176fd64', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('unknown', 3, 'response', 1735689600.7763531, 'worker-host:18722:b176fd64', 1, 1, 1, NULL, NULL, 'resp_32e1a744386292480296a399eeeb7f8b', 'req_64f3134523bf8a03ea0f1d32c0e957a4', NULL, 'scripted', 'completed', NULL, NULL, 14, 90, NULL, NULL, NULL, '{"id":"resp_32e1a744386292480296a399eeeb7f8b","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x4cb677d3ca2ffb77c637","encrypted_content":"InJzX3QweDRjYjY3N2QzY2EyZmZiNzdjNjM3Ig==.dc1359f716f3d3a5"},{"type":"function_call","name":"mail","arguments":"{\"order_id\": \"U1\"}","status":"completed","id":"fc_t0x2c0772f14d45a9fc9063r4cb677d3ca2ffb77c637","call_id":"call_t0x6946f3ab0cc6e0506005"}],"usage":{"total_tokens":104,"input_tokens":14,"output_tokens":90,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('unknown', 4, 'function_call', 1735689600.776774, 'worker-host:18722:b176fd64', 1, 1, NULL, 'call_t0x6946f3ab0cc6e0506005', NULL, 'resp_32e1a744386292480296a399eeeb7f8b', NULL, 'fc_t0x2c0772f14d45a9fc9063r4cb677d3ca2ffb77c637', 'mail', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"order_id": "U1"}', NULL);
INSERT INTO workflow_steps VALUES ('unknown', 5, 'tool_planned', 1735689600.783921, 'worker-host:18722:b176fd64', 1, NULL, NULL, 'call_t0x6946f3ab0cc6e0506005', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"0092fe4d2a206222"}', NULL, NULL, '["U1","receipt"]', NULL);
INSERT INTO workflow_steps VALUES ('unknown', 6, 'tool_started', 1735689600.7842727, 'worker-host:18722:b176fd64', 1, NULL, 1, 'call_t0x6946f3ab0cc6e0506005', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689660.784}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('unknown', 7, 'resumed', 1735689900.0877216, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'crash', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('unknown', 8, 'tool_finished', 1735689900.101929, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t0x6946f3ab0cc6e0506005', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', 'interrupted', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('unknown', 9, 'blocked', 1735689900.1096036, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0x6946f3ab0cc6e0506005', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', NULL, 'outcome_unknown', NULL, NULL, NULL, NULL, 'mail was cut off, so nobody knows whether it took effect. It has no reconciler.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('waiting', 1, 'submitted', 1735689900.1232421, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"mail U1"}', NULL);
INSERT INTO workflow_steps VALUES ('waiting', 2, 'request', 1735689900.123456, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('waiting', 3, 'response', 1735689900.1351786, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, 'resp_e77273c87ec2948f95ed47db63b33867', 'req_1243a8155ad1d1f7d9540e3340ebbdc0', NULL, 'scripted', 'completed', NULL, NULL, 14, 90, NULL, NULL, NULL, '{"id":"resp_e77273c87ec2948f95ed47db63b33867","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x3a302a39d52994ed578a","encrypted_content":"InJzX3QweDNhMzAyYTM5ZDUyOTk0ZWQ1NzhhIg==.56df5fe97aadcb5e"},{"type":"function_call","name":"mail","arguments":"{\"order_id\": \"U1\"}","status":"completed","id":"fc_t0x9ecd1d2310e8da428cc2r3a302a39d52994ed578a","call_id":"call_t0x09cd07a62b73dbed737c"}],"usage":{"total_tokens":104,"input_tokens":14,"output_tokens":90,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('waiting', 4, 'function_call', 1735689900.1352901, 'worker-host:18656:c27cccde', 1, 1, NULL, 'call_t0x09cd07a62b73dbed737c', NULL, 'resp_e77273c87ec2948f95ed47db63b33867', NULL, 'fc_t0x9ecd1d2310e8da428cc2r3a302a39d52994ed578a', 'mail', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"order_id": "U1"}', NULL);
INSERT INTO workflow_steps VALUES ('waiting', 5, 'tool_planned', 1735689900.1418226, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0x09cd07a62b73dbed737c', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"0092fe4d2a206222"}', NULL, NULL, '["U1","receipt"]', NULL);
INSERT INTO workflow_steps VALUES ('waiting', 6, 'waiting', 1735689900.151478, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0x09cd07a62b73dbed737c', 'op_e38344a756da1d1cf6f1c481585c8646', NULL, NULL, NULL, 'mail', NULL, 'operation', NULL, NULL, NULL, NULL, 'Waiting for another call''s attempt at the same operation to be settled.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 1, 'submitted', 1735689900.1999834, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"tenant":"acme","names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund C1 500","context":{"user":"u1"},"metadata":{"n":1}}', NULL);
INSERT INTO workflow_steps VALUES ('completed', 2, 'request', 1735689900.2001894, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 3, 'response', 1735689900.2084296, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, 'resp_b299cb47968028a68086a0757a885446', 'req_c1f274bef8da59833a0446a0385e861f', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, '{"id":"resp_b299cb47968028a68086a0757a885446","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0xd1d6c93b6cef67fefdc3","encrypted_content":"InJzX3QweGQxZDZjOTNiNmNlZjY3ZmVmZGMzIg==.5b4df6fe323bd008"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"C1\", \"cents\": 500}","status":"completed","id":"fc_t0xa0bd7d3f62ffebac6bf1rd1d6c93b6cef67fefdc3","call_id":"call_t0x268a50dca8d84b094b46"}],"usage":{"total_tokens":110,"input_tokens":16,"output_tokens":94,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('completed', 4, 'function_call', 1735689900.2085238, 'worker-host:18656:c27cccde', 1, 1, NULL, 'call_t0x268a50dca8d84b094b46', NULL, 'resp_b299cb47968028a68086a0757a885446', NULL, 'fc_t0xa0bd7d3f62ffebac6bf1rd1d6c93b6cef67fefdc3', 'refund', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"order_id": "C1", "cents": 500}', NULL);
INSERT INTO workflow_steps VALUES ('completed', 5, 'tool_planned', 1735689900.2087767, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0x268a50dca8d84b094b46', 'op_f4118efa20dcf1eaff750e1749f4cf67', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"7fbcf70c19cc6ed2"}', NULL, NULL, '"C1"', NULL);
INSERT INTO workflow_steps VALUES ('completed', 6, 'tool_started', 1735689900.2167938, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t0x268a50dca8d84b094b46', 'op_f4118efa20dcf1eaff750e1749f4cf67', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.217}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 7, 'tool_finished', 1735689900.2235684, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t0x268a50dca8d84b094b46', 'op_f4118efa20dcf1eaff750e1749f4cf67', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 8, 'function_call_output', 1735689900.2235804, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0x268a50dca8d84b094b46', 'op_f4118efa20dcf1eaff750e1749f4cf67', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, '{"call_id":"call_t0x268a50dca8d84b094b46","ok":true,"data":{"refunded":500,"card":"***"},"error":{"code":null,"message":null,"retryable":false}}', '{"call_id":"call_t0x268a50dca8d84b094b46","ok":true,"data":{"refunded":500,"card":"4242-4242"},"error":{"code":null,"message":null,"retryable":false}}', NULL);
INSERT INTO workflow_steps VALUES ('completed', 9, 'request', 1735689900.2237267, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 10, 'response', 1735689900.237126, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, 'resp_08bdde79df02d5dcdee922f5399d48b0', 'req_c3b8acaf089ff63f5b87acc382bf59f0', NULL, 'scripted', 'completed', NULL, NULL, 176, 104, NULL, NULL, NULL, '{"id":"resp_08bdde79df02d5dcdee922f5399d48b0","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","role":"assistant","status":"completed","content":[{"type":"output_text","text":"{\"request\": \"refund C1 500\", \"note\": \"退款 isn''t \\\"late\\\";\\n\\\\ 100% \\u0000 🙂\", \"reports\": [{\"call_id\": \"call_t0x268a50dca8d84b094b46\", \"status\": \"ok\", \"data\": null, \"error\": null}]}","annotations":[],"logprobs":[]}],"id":"msg_t1x4e1f444cac389a277b86"}],"usage":{"total_tokens":280,"input_tokens":176,"output_tokens":104,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('completed', 11, 'validation', 1735689900.2378054, 'worker-host:18656:c27cccde', 1, 2, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('completed', 12, 'completed', 1735689900.237815, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"answer":{"request":"refund C1 500","note":"退款 isn''t \"late\";\n\\ 100% \u0000 🙂","reports":[{"call_id":"call_t0x268a50dca8d84b094b46","status":"ok","data":null,"error":null}]}}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 1, 'submitted', 1735689900.2453713, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"tenant":"acme","parent":["completed",12],"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"mail C1"}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 2, 'request', 1735689900.2562199, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 3, 'response', 1735689900.2629724, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, 'resp_792a7bb3cfd9aed36156853914041e1b', 'req_079df3b30830c622fa114046914296e0', NULL, 'scripted', 'completed', NULL, NULL, 290, 90, NULL, NULL, NULL, '{"id":"resp_792a7bb3cfd9aed36156853914041e1b","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t2x831ff91d276ca425e881","encrypted_content":"InJzX3QyeDgzMWZmOTFkMjc2Y2E0MjVlODgxIg==.a279b77a04a7bad1"},{"type":"function_call","name":"mail","arguments":"{\"order_id\": \"C1\"}","status":"completed","id":"fc_t2x2e504af639bfec1ef618r831ff91d276ca425e881","call_id":"call_t2xa2102c3ccf255814e16e"}],"usage":{"total_tokens":380,"input_tokens":290,"output_tokens":90,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 4, 'function_call', 1735689900.263062, 'worker-host:18656:c27cccde', 1, 1, NULL, 'call_t2xa2102c3ccf255814e16e', NULL, 'resp_792a7bb3cfd9aed36156853914041e1b', NULL, 'fc_t2x2e504af639bfec1ef618r831ff91d276ca425e881', 'mail', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"order_id": "C1"}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 5, 'tool_planned', 1735689900.2673204, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t2xa2102c3ccf255814e16e', 'op_c125186d847ee794cf8ec60e15eb0d0c', NULL, NULL, NULL, 'mail', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"af4207771e327658"}', NULL, NULL, '["C1","receipt"]', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 6, 'tool_started', 1735689900.267586, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t2xa2102c3ccf255814e16e', 'op_c125186d847ee794cf8ec60e15eb0d0c', NULL, NULL, NULL, 'mail', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.268}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 7, 'tool_finished', 1735689900.2717772, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t2xa2102c3ccf255814e16e', 'op_c125186d847ee794cf8ec60e15eb0d0c', NULL, NULL, NULL, 'mail', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 8, 'function_call_output', 1735689900.2717876, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t2xa2102c3ccf255814e16e', 'op_c125186d847ee794cf8ec60e15eb0d0c', NULL, NULL, NULL, 'mail', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"call_id":"call_t2xa2102c3ccf255814e16e","ok":true,"data":"sent","error":{"code":null,"message":null,"retryable":false}}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 9, 'request', 1735689900.271872, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 10, 'response', 1735689900.278886, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, 'resp_ead543128a56cc90b30d2117eb636f3b', 'req_a59ede9a27358e423dc9967b221808b6', NULL, 'scripted', 'completed', NULL, NULL, 438, 102, NULL, NULL, NULL, '{"id":"resp_ead543128a56cc90b30d2117eb636f3b","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","role":"assistant","status":"completed","content":[{"type":"output_text","text":"{\"request\": \"mail C1\", \"note\": \"退款 isn''t \\\"late\\\";\\n\\\\ 100% \\u0000 🙂\", \"reports\": [{\"call_id\": \"call_t2xa2102c3ccf255814e16e\", \"status\": \"ok\", \"data\": null, \"error\": null}]}","annotations":[],"logprobs":[]}],"id":"msg_t3x6b83889a11f62acb8a45"}],"usage":{"total_tokens":540,"input_tokens":438,"output_tokens":102,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 11, 'validation', 1735689900.2794266, 'worker-host:18656:c27cccde', 1, 2, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('follow-up', 12, 'completed', 1735689900.2794342, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"answer":{"request":"mail C1","note":"退款 isn''t \"late\";\n\\ 100% \u0000 🙂","reports":[{"call_id":"call_t2xa2102c3ccf255814e16e","status":"ok","data":null,"error":null}]}}', NULL);
INSERT INTO workflow_steps VALUES ('erased', 2, 'request', 1735689900.2844896, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 6, 'tool_started', 1735689900.2997868, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t0x6293e01eeaa3ad90b45e', 'op_d0e7a4b3b646031f2c62a1d2350bceb7', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.3}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 7, 'tool_finished', 1735689900.304424, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t0x6293e01eeaa3ad90b45e', 'op_d0e7a4b3b646031f2c62a1d2350bceb7', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 9, 'request', 1735689900.304561, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 11, 'validation', 1735689900.3119953, 'worker-host:18656:c27cccde', 1, 2, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 1, 'submitted', 1735689900.2843077, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 3, 'response', 1735689900.2925527, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, 'resp_e5001a4935db31ae88b261597adc4186', 'req_76198f3909d6244e2b7b9506a605dea6', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 4, 'function_call', 1735689900.292678, 'worker-host:18656:c27cccde', 1, 1, NULL, 'call_t0x6293e01eeaa3ad90b45e', NULL, 'resp_e5001a4935db31ae88b261597adc4186', NULL, 'fc_t0x16aafbdd323186e6e501r7a1f1a7c5e90cbfe52b3', 'refund', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 5, 'tool_planned', 1735689900.2930408, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0x6293e01eeaa3ad90b45e', 'op_d0e7a4b3b646031f2c62a1d2350bceb7', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"32931c29a4bef72d"}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 8, 'function_call_output', 1735689900.3044353, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0x6293e01eeaa3ad90b45e', 'op_d0e7a4b3b646031f2c62a1d2350bceb7', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 10, 'response', 1735689900.3113647, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, 'resp_21dcfa2d68a709a01e5277d95c0dcb79', 'req_d453f29167eb112930821cad8a8cf389', NULL, 'scripted', 'completed', NULL, NULL, 176, 104, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('erased', 12, 'completed', 1735689900.3120043, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('approval', 1, 'submitted', 1735689900.3526504, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund A1 20000"}', NULL);
INSERT INTO workflow_steps VALUES ('approval', 2, 'request', 1735689900.3528106, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 8, 'function_call_output', 1735689900.462816, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0xd462d9958b74e41f8717', 'op_9baf62a5c70e1d575b92e2b9693ed605', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, '{"call_id":"call_t0xd462d9958b74e41f8717","ok":true,"data":{"refunded":100,"card":"***"},"error":{"code":null,"message":null,"retryable":false}}', '{"call_id":"call_t0xd462d9958b74e41f8717","ok":true,"data":{"refunded":100,"card":"4242-4242"},"error":{"code":null,"message":null,"retryable":false}}', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 9, 'request', 1735689900.4629943, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 7, 'tool_finished', 1735689900.549613, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t0x94063e2e1ef37864dd2f', 'op_43df5a4808db579c2f408f493ac1c3c3', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 8, 'function_call_output', 1735689900.5496776, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0x94063e2e1ef37864dd2f', 'op_43df5a4808db579c2f408f493ac1c3c3', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, '{"call_id":"call_t0x94063e2e1ef37864dd2f","ok":true,"data":{"refunded":500,"card":"***"},"error":{"code":null,"message":null,"retryable":false}}', '{"call_id":"call_t0x94063e2e1ef37864dd2f","ok":true,"data":{"refunded":500,"card":"4242-4242"},"error":{"code":null,"message":null,"retryable":false}}', NULL);
INSERT INTO workflow_steps VALUES ('approval', 3, 'response', 1735689900.3588371, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, 'resp_38431a3ef8fd2f753209d396c567c03e', 'req_9b321616516340955712e573f608f806', NULL, 'scripted', 'completed', NULL, NULL, 16, 95, NULL, NULL, NULL, '{"id":"resp_38431a3ef8fd2f753209d396c567c03e","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x5c1426e85a1726fc57b2","encrypted_content":"InJzX3QweDVjMTQyNmU4NWExNzI2ZmM1N2IyIg==.c0053d8d198d909a"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"A1\", \"cents\": 20000}","status":"completed","id":"fc_t0xfa71182be0898d7ce663r5c1426e85a1726fc57b2","call_id":"call_t0xecbfecfae9cdaa708f67"}],"usage":{"total_tokens":111,"input_tokens":16,"output_tokens":95,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('approval', 4, 'function_call', 1735689900.3589284, 'worker-host:18656:c27cccde', 1, 1, NULL, 'call_t0xecbfecfae9cdaa708f67', NULL, 'resp_38431a3ef8fd2f753209d396c567c03e', NULL, 'fc_t0xfa71182be0898d7ce663r5c1426e85a1726fc57b2', 'refund', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"order_id": "A1", "cents": 20000}', NULL);
INSERT INTO workflow_steps VALUES ('approval', 5, 'tool_planned', 1735689900.3591783, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0xecbfecfae9cdaa708f67', 'op_f8b9d4292535422398d2cfd31d041437', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"f10c02700af03197"}', NULL, NULL, '"A1"', NULL);
INSERT INTO workflow_steps VALUES ('approval', 6, 'blocked', 1735689900.3649135, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0xecbfecfae9cdaa708f67', 'op_f8b9d4292535422398d2cfd31d041437', NULL, NULL, NULL, 'refund', NULL, 'approval', NULL, NULL, NULL, NULL, 'refund needs approval.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 1, 'submitted', 1735689900.370994, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund X1 20000"}', NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 2, 'request', 1735689900.3711812, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 3, 'response', 1735689900.377582, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, 'resp_e1d87db979fbcf81230364100e9d4dcf', 'req_ab12d0f6dba717ae60bf6306909b565b', NULL, 'scripted', 'completed', NULL, NULL, 16, 95, NULL, NULL, NULL, '{"id":"resp_e1d87db979fbcf81230364100e9d4dcf","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x8de1336cc0a20a038f87","encrypted_content":"InJzX3QweDhkZTEzMzZjYzBhMjBhMDM4Zjg3Ig==.7607d9021a1b7a97"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"X1\", \"cents\": 20000}","status":"completed","id":"fc_t0x0b23c19b113e645e2ff6r8de1336cc0a20a038f87","call_id":"call_t0xf247d7d5b2eea62b2be5"}],"usage":{"total_tokens":111,"input_tokens":16,"output_tokens":95,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 4, 'function_call', 1735689900.377733, 'worker-host:18656:c27cccde', 1, 1, NULL, 'call_t0xf247d7d5b2eea62b2be5', NULL, 'resp_e1d87db979fbcf81230364100e9d4dcf', NULL, 'fc_t0x0b23c19b113e645e2ff6r8de1336cc0a20a038f87', 'refund', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"order_id": "X1", "cents": 20000}', NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 5, 'tool_planned', 1735689900.3779774, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0xf247d7d5b2eea62b2be5', 'op_ccff6a8ffee8803e734db57e671483b9', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"2c5f485d4956520e"}', NULL, NULL, '"X1"', NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 6, 'blocked', 1735689900.3838272, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0xf247d7d5b2eea62b2be5', 'op_ccff6a8ffee8803e734db57e671483b9', NULL, NULL, NULL, 'refund', NULL, 'approval', NULL, NULL, NULL, NULL, 'refund needs approval.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('cancelled', 7, 'decision', 1735689900.3923762, 'operator', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'cancel', NULL, NULL, NULL, NULL, NULL, '{"model":"idle","calls":{"call_t0xf247d7d5b2eea62b2be5":"not_started"}}', 'A mistake', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 1, 'submitted', 1735689900.4240139, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund B1 100"}', NULL);
INSERT INTO workflow_steps VALUES ('row-2', 1, 'submitted', 1735689900.4240139, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund B2 200"}', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 2, 'request', 1735689900.4413087, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 3, 'response', 1735689900.4485433, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, 'resp_a6bdd80e7df98e87dc083215bb13d93f', 'req_e53948e82d20be5934f1a682c921d926', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, '{"id":"resp_a6bdd80e7df98e87dc083215bb13d93f","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x54103ca72c98d34ad97e","encrypted_content":"InJzX3QweDU0MTAzY2E3MmM5OGQzNGFkOTdlIg==.454e5e30b7aae9b9"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"B1\", \"cents\": 100}","status":"completed","id":"fc_t0xa8f58e4e97b365a0e082r54103ca72c98d34ad97e","call_id":"call_t0xd462d9958b74e41f8717"}],"usage":{"total_tokens":110,"input_tokens":16,"output_tokens":94,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 4, 'function_call', 1735689900.4486632, 'worker-host:18656:c27cccde', 1, 1, NULL, 'call_t0xd462d9958b74e41f8717', NULL, 'resp_a6bdd80e7df98e87dc083215bb13d93f', NULL, 'fc_t0xa8f58e4e97b365a0e082r54103ca72c98d34ad97e', 'refund', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"order_id": "B1", "cents": 100}', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 5, 'tool_planned', 1735689900.4489458, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0xd462d9958b74e41f8717', 'op_9baf62a5c70e1d575b92e2b9693ed605', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"a9f5e58adb1383cd"}', NULL, NULL, '"B1"', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 6, 'tool_started', 1735689900.456043, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t0xd462d9958b74e41f8717', 'op_9baf62a5c70e1d575b92e2b9693ed605', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.456}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 7, 'tool_finished', 1735689900.4628015, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t0xd462d9958b74e41f8717', 'op_9baf62a5c70e1d575b92e2b9693ed605', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 6, 'tool_started', 1735689900.5444436, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t0x94063e2e1ef37864dd2f', 'op_43df5a4808db579c2f408f493ac1c3c3', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.544}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 10, 'response', 1735689900.472279, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, 'resp_ad8600207560302528036d3876ac2408', 'req_b6be960f845ba086fa83cb4f841322da', NULL, 'scripted', 'completed', NULL, NULL, 176, 104, NULL, NULL, NULL, '{"id":"resp_ad8600207560302528036d3876ac2408","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","role":"assistant","status":"completed","content":[{"type":"output_text","text":"{\"request\": \"refund B1 100\", \"note\": \"退款 isn''t \\\"late\\\";\\n\\\\ 100% \\u0000 🙂\", \"reports\": [{\"call_id\": \"call_t0xd462d9958b74e41f8717\", \"status\": \"ok\", \"data\": null, \"error\": null}]}","annotations":[],"logprobs":[]}],"id":"msg_t1xb4b0aa22a1f07f62ccd1"}],"usage":{"total_tokens":280,"input_tokens":176,"output_tokens":104,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('row-1', 11, 'validation', 1735689900.473769, 'worker-host:18656:c27cccde', 1, 2, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('row-1', 12, 'completed', 1735689900.4737782, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"answer":{"request":"refund B1 100","note":"退款 isn''t \"late\";\n\\ 100% \u0000 🙂","reports":[{"call_id":"call_t0xd462d9958b74e41f8717","status":"ok","data":null,"error":null}]}}', NULL);
INSERT INTO workflow_steps VALUES ('queued', 1, 'submitted', 1735689900.4803724, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund Q1 500"}', NULL);
INSERT INTO workflow_steps VALUES ('failed', 1, 'submitted', 1735689900.4911566, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund F1 500"}', NULL);
INSERT INTO workflow_steps VALUES ('failed', 2, 'request', 1735689900.491349, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('failed', 3, 'response', 1735689900.4996629, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, 'resp_b3414f56441f9dc645e11fbc24cf2726', 'req_171c93cd2dd4cbebe9a6cf9303a6659c', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, '{"id":"resp_b3414f56441f9dc645e11fbc24cf2726","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0xcd825bbe05321759db17","encrypted_content":"InJzX3QweGNkODI1YmJlMDUzMjE3NTlkYjE3Ig==.55f422b19679dfe6"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"F1\", \"cents\": 500}","status":"completed","id":"fc_t0x4b16b173c15380eb2a8crcd825bbe05321759db17","call_id":"call_t0x401241d3069e62659251"}],"usage":{"total_tokens":110,"input_tokens":16,"output_tokens":94,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('failed', 4, 'function_call', 1735689900.4997828, 'worker-host:18656:c27cccde', 1, 1, NULL, 'call_t0x401241d3069e62659251', NULL, 'resp_b3414f56441f9dc645e11fbc24cf2726', NULL, 'fc_t0x4b16b173c15380eb2a8crcd825bbe05321759db17', 'refund', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"order_id": "F1", "cents": 500}', NULL);
INSERT INTO workflow_steps VALUES ('failed', 5, 'tool_planned', 1735689900.5001276, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0x401241d3069e62659251', 'op_9afa99a4c72548c892365731324190f7', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"146b6ed5502aa4eb"}', NULL, NULL, '"F1"', NULL);
INSERT INTO workflow_steps VALUES ('failed', 6, 'tool_started', 1735689900.5071905, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t0x401241d3069e62659251', 'op_9afa99a4c72548c892365731324190f7', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735689960.507}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('failed', 7, 'tool_finished', 1735689900.5122488, 'worker-host:18656:c27cccde', 1, NULL, 1, 'call_t0x401241d3069e62659251', 'op_9afa99a4c72548c892365731324190f7', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('failed', 8, 'function_call_output', 1735689900.5122607, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0x401241d3069e62659251', 'op_9afa99a4c72548c892365731324190f7', NULL, NULL, NULL, 'refund', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, '{"call_id":"call_t0x401241d3069e62659251","ok":true,"data":{"refunded":500,"card":"***"},"error":{"code":null,"message":null,"retryable":false}}', '{"call_id":"call_t0x401241d3069e62659251","ok":true,"data":{"refunded":500,"card":"4242-4242"},"error":{"code":null,"message":null,"retryable":false}}', NULL);
INSERT INTO workflow_steps VALUES ('failed', 9, 'request', 1735689900.512413, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('failed', 10, 'request_failed', 1735689900.5209687, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, NULL, 'req_7772639f4d9ce5b20aaa453951a835a3', NULL, NULL, 'rejected', 'REQUEST_REJECTED', NULL, NULL, NULL, '{"api_code":"invalid_prompt","http_status":400}', 'The scripted request failed.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('failed', 11, 'failed', 1735689900.5210426, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'REQUEST_REJECTED', NULL, NULL, NULL, NULL, 'The scripted request failed.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 1, 'submitted', 1735689900.5267677, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund T1 500"}', NULL);
INSERT INTO workflow_steps VALUES ('timer', 2, 'request', 1735689900.526956, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 3, 'response', 1735689900.5368776, 'worker-host:18656:c27cccde', 1, 1, 1, NULL, NULL, 'resp_d230e572b409a11e77cf03e43ef0c70e', 'req_a026319f4eb35da33bfa33abc4428b3f', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, '{"id":"resp_d230e572b409a11e77cf03e43ef0c70e","object":"response","created_at":1798729299,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0x8d012ecbb1c2a768ca4e","encrypted_content":"InJzX3QweDhkMDEyZWNiYjFjMmE3NjhjYTRlIg==.2854652958c87aa4"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"T1\", \"cents\": 500}","status":"completed","id":"fc_t0x3ea17d3d2a05d8619fcer8d012ecbb1c2a768ca4e","call_id":"call_t0x94063e2e1ef37864dd2f"}],"usage":{"total_tokens":110,"input_tokens":16,"output_tokens":94,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('timer', 4, 'function_call', 1735689900.5370042, 'worker-host:18656:c27cccde', 1, 1, NULL, 'call_t0x94063e2e1ef37864dd2f', NULL, 'resp_d230e572b409a11e77cf03e43ef0c70e', NULL, 'fc_t0x3ea17d3d2a05d8619fcer8d012ecbb1c2a768ca4e', 'refund', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"order_id": "T1", "cents": 500}', NULL);
INSERT INTO workflow_steps VALUES ('timer', 5, 'tool_planned', 1735689900.5373123, 'worker-host:18656:c27cccde', 1, NULL, NULL, 'call_t0x94063e2e1ef37864dd2f', 'op_43df5a4808db579c2f408f493ac1c3c3', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"6fb0c7b8215e8d3b"}', NULL, NULL, '"T1"', NULL);
INSERT INTO workflow_steps VALUES ('timer', 9, 'request', 1735689900.5498133, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,8]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 10, 'request_failed', 1735689900.557589, 'worker-host:18656:c27cccde', 1, 2, 1, NULL, NULL, NULL, 'req_d32b5a054a89b4939c6ac4f52f0f994b', NULL, NULL, 'transient', NULL, NULL, NULL, NULL, '{"http_status":503,"retry_at":1735690400.5575244}', 'The scripted request failed.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('timer', 11, 'waiting', 1735689900.5577343, 'worker-host:18656:c27cccde', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'backoff', NULL, NULL, NULL, '{"until":1735690400.5575244}', 'Waiting before the next try.', NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('running', 1, 'submitted', 1735690200.7372315, 'worker-host:18751:a70e21a2', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'shop', NULL, NULL, NULL, NULL, NULL, '{"limits":{"max_turns":16,"max_repairs":2},"names_calls":true,"sensitive":{"refund":["card"],"mail":[]}}', NULL, NULL, '{"input":"refund R1 500"}', NULL);
INSERT INTO workflow_steps VALUES ('running', 2, 'request', 1735690200.737563, 'worker-host:18751:a70e21a2', 1, 1, 1, NULL, NULL, NULL, NULL, NULL, 'scripted', NULL, NULL, '3.76.1', NULL, NULL, '{"definition":"3bc8630f8379bd206b37","steps":[1,1]}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_steps VALUES ('running', 3, 'response', 1735690200.7791789, 'worker-host:18751:a70e21a2', 1, 1, 1, NULL, NULL, 'resp_c0224f2f6a646aa3d374c2a16fc3cda4', 'req_57a851956c16389dde0f2b4553e0afd6', NULL, 'scripted', 'completed', NULL, NULL, 16, 94, NULL, NULL, NULL, '{"id":"resp_c0224f2f6a646aa3d374c2a16fc3cda4","object":"response","created_at":1798729301,"background":false,"max_output_tokens":null,"metadata":{},"model":"scripted","parallel_tool_calls":true,"previous_response_id":null,"reasoning":null,"store":false,"text":{"format":{"type":"json_schema","name":"Answer","schema":{"type":"object","properties":{"request":{"type":"string"},"note":{"type":"string"},"reports":{"type":"array","items":{"$ref":"#/$defs/ToolReport"}}},"required":["request","note","reports"],"additionalProperties":false,"$defs":{"ReportedError":{"type":"object","description":"A failed call''s error, copied from its output.","properties":{"code":{"type":"string"},"message":{"type":"string"},"retryable":{"type":"boolean"}},"required":["code","message","retryable"],"additionalProperties":false},"ToolReport":{"type":"object","description":"How one tool call went, copied from its output. A failure has null data; a success has a null error.","properties":{"call_id":{"type":"string"},"status":{"type":"string","enum":["ok","error"]},"data":{"type":"null"},"error":{"anyOf":[{"$ref":"#/$defs/ReportedError"},{"type":"null"}]}},"required":["call_id","status","data","error"],"additionalProperties":false}}},"strict":true}},"tool_choice":"auto","truncation":"disabled","conversation":null,"status":"completed","error":null,"incomplete_details":null,"output":[{"type":"reasoning","summary":[],"id":"rs_t0xf948470b6b98647887c8","encrypted_content":"InJzX3QweGY5NDg0NzBiNmI5ODY0Nzg4N2M4Ig==.ba470231e9ea3413"},{"type":"function_call","name":"refund","arguments":"{\"order_id\": \"R1\", \"cents\": 500}","status":"completed","id":"fc_t0x94872a24c49050ac7535rf948470b6b98647887c8","call_id":"call_t0xf7a93f1b22f387800e45"}],"usage":{"total_tokens":110,"input_tokens":16,"output_tokens":94,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}}}', NULL);
INSERT INTO workflow_steps VALUES ('running', 4, 'function_call', 1735690200.7793758, 'worker-host:18751:a70e21a2', 1, 1, NULL, 'call_t0xf7a93f1b22f387800e45', NULL, 'resp_c0224f2f6a646aa3d374c2a16fc3cda4', NULL, 'fc_t0x94872a24c49050ac7535rf948470b6b98647887c8', 'refund', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"order_id": "R1", "cents": 500}', NULL);
INSERT INTO workflow_steps VALUES ('running', 5, 'tool_planned', 1735690200.7800117, 'worker-host:18751:a70e21a2', 1, NULL, NULL, 'call_t0xf7a93f1b22f387800e45', 'op_d9d580f3b290f383f9413020d27bb9f7', NULL, NULL, NULL, 'refund', 'write', NULL, NULL, NULL, NULL, '{"timeout":60.0,"settle":10.0,"attempts":3,"digest":"50f3bcdc4723cfd4"}', NULL, NULL, '"R1"', NULL);
INSERT INTO workflow_steps VALUES ('running', 6, 'tool_started', 1735690200.794477, 'worker-host:18751:a70e21a2', 1, NULL, 1, 'call_t0xf7a93f1b22f387800e45', 'op_d9d580f3b290f383f9413020d27bb9f7', NULL, NULL, NULL, 'refund', NULL, NULL, NULL, NULL, NULL, '{"deadline":1735690260.794}', NULL, NULL, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('failed', 'shop', 'cdf57d718e11a899dd7e2411432babf1', 'failed', 2, 11, 0, 1735689900.4911566, NULL, NULL, 'REQUEST_REJECTED', NULL, NULL, NULL, NULL, 1735689900.5210426, NULL);
INSERT INTO workflow_tasks VALUES ('unknown', 'shop', '8346013b2a02e84cd58054960824d32d', 'blocked', 4, 9, 0, 1735689600.7374067, NULL, NULL, 'outcome_unknown', NULL, NULL, 'op_e38344a756da1d1cf6f1c481585c8646', 2, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('timer', 'shop', '71209a3277560346f3a8972bf5902f4e', 'waiting', 2, 11, 0, 1735689900.5267677, NULL, NULL, 'backoff', NULL, 1735690400.5575244, NULL, NULL, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('waiting', 'shop', '8346013b2a02e84cd58054960824d32d', 'waiting', 2, 6, 0, 1735689900.1232421, NULL, NULL, 'operation', NULL, NULL, 'op_e38344a756da1d1cf6f1c481585c8646', 2, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('running', 'shop', 'dba037a2bb3caf0f2409706578eef21c', 'running', 1, 6, 0, 1735690200.7372315, NULL, NULL, NULL, 'worker-host:18751:a70e21a2', NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('completed', 'shop', 'd5a6747d42864e3a0b829de159d8cd1c', 'completed', 2, 12, 0, 1735689900.1999834, 'acme', NULL, NULL, NULL, NULL, NULL, NULL, 1735689900.237815, NULL);
INSERT INTO workflow_tasks VALUES ('follow-up', 'shop', '629edb0cd6f071672e3909687c1e03ca', 'completed', 2, 12, 0, 1735689900.2453713, 'acme', 'completed', NULL, NULL, NULL, NULL, NULL, 1735689900.2794342, NULL);
INSERT INTO workflow_tasks VALUES ('erased', 'shop', '612f65b00d010fe3506f21aaefea90a4', 'completed', 2, 12, 0, 1735689900.2843077, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1735689900.3120043, 1735689900.316742);
INSERT INTO workflow_tasks VALUES ('approval', 'shop', '99133408276373b1e3b0625f6cfc944f', 'blocked', 2, 6, 0, 1735689900.3526504, NULL, NULL, 'approval', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('cancelled', 'shop', 'ef4651d1df71153927cd5b3b0e0dd3b3', 'cancelled', 3, 7, 0, 1735689900.370994, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1735689900.3923762, NULL);
INSERT INTO workflow_tasks VALUES ('row-2', 'shop', '39fa432c928e4560d06f2af14d232cb2', 'queued', 0, 1, 0, 1735689900.4240139, NULL, NULL, NULL, NULL, 1735689900.4240139, NULL, NULL, NULL, NULL);
INSERT INTO workflow_tasks VALUES ('row-1', 'shop', '045b2b504232ec971487e83316b6bebf', 'completed', 2, 12, 0, 1735689900.4240139, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1735689900.4737782, NULL);
INSERT INTO workflow_tasks VALUES ('queued', 'shop', '98429ca1a5833a35f003cef62c935fb4', 'queued', 0, 1, 0, 1735689900.4803724, NULL, NULL, NULL, NULL, 1735689900.4803724, NULL, NULL, NULL, NULL);
INSERT INTO workflow_workers VALUES ('worker-host:18751:a70e21a2', 4, 1735690230.794579, 'worker-host', '/tmp/workflow-worker-nloowysy/lock');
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
