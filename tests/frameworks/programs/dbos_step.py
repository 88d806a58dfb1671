from dbos import DBOS, SetWorkflowID

from workflow import Ledger

from .plain_loop import ask, loop
from .shop import LOG, bare_refund, refund


def main(prompt, guarded):
    config = {"name": "shop", "system_database_url": "sqlite:///dbos.db", "application_version": "1"}
    DBOS(config=config | {"enable_otlp": False, "log_level": "ERROR"})
    refund_step = DBOS.step()(Ledger([refund], LOG).wrap(refund) if guarded else bare_refund)
    ask_step = DBOS.step()(ask)

    @DBOS.workflow()
    def support(prompt):
        return loop(prompt, ask_step, lambda arguments: refund_step(**arguments).model_dump_json())

    DBOS.launch()
    with SetWorkflowID("ticket-7"):
        answer = DBOS.start_workflow(support, prompt).get_result()
    DBOS.destroy()
    return answer
