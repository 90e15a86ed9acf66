from stable_baselines3 import SAC

agent = SAC(
    "MlpPolicy",
    "Pendulum-v1",
    seed=0,
    device="cpu",
    learning_starts=20,
    batch_size=16,
    buffer_size=500,
    policy_kwargs={"net_arch": [16]},
)
agent.learn(45)
