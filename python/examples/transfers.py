"""Tasks that move money between accounts in transactions, so that none is lost."""

import asyncio
from functools import partial

import farleaf.aio
from farleaf.aio import Transaction, Tree


async def transfer(accounts: Tree, payer: str, payee: str, tx: Transaction) -> None:
    paying, receiving = await tx.get_many(accounts, [payer, payee])
    await tx.put(accounts, payer, str(int(paying or 0) - 1))
    await tx.put(accounts, payee, str(int(receiving or 0) + 1))


async def main() -> None:
    async with farleaf.aio.local() as client:
        accounts = await client.bulk_load("accounts", {"ada": "100", "bo": "100", "cy": "100"})
        payments = [("ada", "bo"), ("bo", "cy")] * 5
        await asyncio.gather(*(client.transact(partial(transfer, accounts, *p)) for p in payments))
        async for name, balance in accounts.items():
            print(name.decode(), int(balance))


if __name__ == "__main__":
    asyncio.run(main())
