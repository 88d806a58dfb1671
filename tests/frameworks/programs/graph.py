from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from workflow import Ledger

from .shop import LOG, MODEL, bare_refund, refund


def main(prompt, guarded):
    function = Ledger([refund], LOG).wrap(refund) if guarded else bare_refund
    model = ChatOpenAI(model=MODEL, use_responses_api=True).bind_tools([function])
    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode([function]))
    builder.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)
    with SqliteSaver.from_conn_string("checkpoints.db") as checkpointer:
        graph, thread = builder.compile(checkpointer), {"configurable": {"thread_id": "ticket-7"}}
        start = None if graph.get_state(thread).next else {"messages": [("user", prompt)]}
        return graph.invoke(start, thread, durability="sync")["messages"][-1].text
