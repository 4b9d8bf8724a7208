apiVersion: v2
name: tunery
description: Reinforcement fine-tuning, serving and metering
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
