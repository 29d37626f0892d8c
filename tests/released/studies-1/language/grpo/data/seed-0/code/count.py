class Count:
    def reset(self, task):
        return task.prompt

    def step(self, text):
        return "Again.", -sum(map(str.isalpha, text)) / 4, any(map(str.isdigit, text))
