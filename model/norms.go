package model

// ResidualNorms names the gains of a block's Attention.Norm and MLP.Norm.
func (c *Config) ResidualNorms(layer int) [2]string {
	halves := c.layout(layer)
	return [2]string{halves[0].norm.Name, halves[1].norm.Name}
}
