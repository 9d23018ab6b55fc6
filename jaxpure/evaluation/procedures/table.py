"""The procedure for each order in which an attack may run its stages."""

from jaxpure.attacks.catalogue import Order
from jaxpure.evaluation.procedures.base import Procedure
from jaxpure.evaluation.procedures.in_turn import LastIterate, Restarts, WarmStarts
from jaxpure.evaluation.procedures.outside import FromFile, UserFunction
from jaxpure.evaluation.procedures.race import Race

PROCEDURES: dict[Order, type[Procedure]] = {
    Order.LAST_ITERATE: LastIterate,
    Order.RESTARTS: Restarts,
    Order.WARM_STARTS: WarmStarts,
    Order.RACE: Race,
    Order.FUNCTION: UserFunction,
    Order.FILE: FromFile,
}
